"""What GPTQ and AWQ share: `qweight`, `qzeros` and `scales`, and options that vary by module."""

import re
from dataclasses import replace

import torch

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import Reader, Spec, Stored, option
from qmoe.formats import Scheme, layout

_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}
# auto-round searches for every key as a regex, but may list thousands that are whole names.
_WHOLE_NAME = re.compile(r"model\.[\w.]+(_proj|\.w\d|gate)")


class GroupedIntegers(Reader):
    """The base of the GPTQ and AWQ readers. `widths` are the bits that a format may have."""

    widths: tuple[int, ...]

    def __init__(self, options: Json) -> None:
        options = {new: options[old] for old, new in _SYNONYMS.items() if old in options} | options
        option(options, "adapter", [None, {}])  # GPTQModel's low-rank correction, in other files
        self._usual = self._read_scheme(options)
        self._names: dict[str, Scheme] = {}
        self._patterns: list[tuple[re.Pattern[str], Scheme]] = []
        # Exclusions are left out, since the tensors show them.
        for key, changes in (options.get("dynamic") or {}).items():  # GPTQModel's
            if not key.startswith("-:"):
                scheme = self._read_scheme(options | changes)
                self._patterns.append((re.compile(key.removeprefix("+:")), scheme))
        for key, changes in (options.get("extra_config") or {}).items():  # auto-round's
            if changes.get("bits", 0) < 16:
                scheme = self._names[key] = self._read_scheme(options | changes)
                if not _WHOLE_NAME.fullmatch(key):
                    self._patterns.append((re.compile(f".*?(?:{key})"), scheme))

    def _read_scheme(self, options: Json) -> Scheme:
        return Scheme(
            weights=f"int{option(options, 'bits', self.widths)}",
            group_size=base.group_size(options),
            offsets=not options.get("sym", True),
        )

    def scheme(self, stored: Stored) -> Scheme | None:
        if not stored.has("qweight", "qzeros", "scales"):
            return None
        aliases = stored.files.aliases(stored.module)
        named = (self._names[alias] for alias in aliases if alias in self._names)
        matches = (s for alias in aliases for regex, s in self._patterns if regex.match(alias))
        scheme = next(named, None) or next(matches, self._usual)
        return replace(scheme, scale_dtype=stored.scale_dtype("scales"))

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        groups = layout(scheme, k)[2]
        zeros = Spec((groups, base.words_for(n, scheme)), [torch.int32])
        return {"scales": Spec((groups, n)), "qzeros": zeros}
