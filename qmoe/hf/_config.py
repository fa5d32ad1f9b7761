"""What `from_pretrained` takes as its `quantization_config`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from transformers.utils.quantization_config import QuantizationConfigMixin

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import check_choice
from qmoe.checkpoint import ACTIVATIONS
from qmoe.formats import Scheme
from qmoe.quantization import Calibration, Overrides, parse_overrides

METHOD = "qmoe"


@dataclass(frozen=True)
class Request:
    """The arguments of `qmoe.hf.from_pretrained` that have no place in a model's config."""

    source: str
    calibration: Calibration | None
    progress: Progress | None
    offloading: bool = False

    def __deepcopy__(self, memo: object) -> Request:
        return self  # transformers copies its arguments, and a copied callback would tell nobody


class QmoeConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Makes transformers' own `from_pretrained` put a model on qmoe's layers.

    A packed checkpoint stays packed. A float one is quantized while it loads, as `qmoe.quantize`
    would without calibration. The report is ``model.hf_quantizer.report``.

    Args:
        activations, mmap: as for `qmoe.load`.
    """

    _request: Request | None = None
    mmap = False

    def __init__(
        self,
        scheme: str | Scheme | None = None,
        *,
        skip: str | Iterable[str] = (),
        overrides: Overrides | None = None,
        activations: str | None = None,
        mmap: bool = False,
    ) -> None:
        check_choice("activations", activations, ACTIVATIONS)
        check_choice("mmap", mmap, (False, True))
        self.quant_method = METHOD
        self.scheme = None if scheme is None else Scheme.parse(scheme).name
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        # Pairs, since transformers sorts a dict's keys when it writes JSON, and the order counts.
        self.overrides = [[p, s and s.name] for p, s in parse_overrides(overrides).items()]
        self.activations = activations
        if mmap:  # or else its dict is one that earlier releases take
            self.mmap = mmap

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "_request"}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if options.keys() - {"scheme", "skip", "overrides", "activations", "mmap"}:  # save wrote it
            raise ValueError(
                f"quantization_config: expected scheme and skip, got {sorted(options)}. If that is "
                "from config.json, only qmoe reads this checkpoint; pass no quantization_config"
            )
        options["overrides"] = dict(options.get("overrides") or ())
        return super().from_dict(options, *args, **kwargs)
