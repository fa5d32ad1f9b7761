"""A description of how a layer is quantized."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch

from qmoe.formats._codings import BLOCK, CODINGS, Coding

_SCALE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_PRESETS = {
    preset: (weights, activations)
    for weights, coding in CODINGS.items()
    for preset, activations in coding.presets.items()
}


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """How weights and activations are coded. ``Scheme.parse("w4a8")`` gives a preset.

    Attributes:
        weights: ``"int8"``, ``"int4"``, ``"fp8"`` (E4M3), ``"hif8"`` (HiFloat8), ``"mxfp4"``,
            ``"nvfp4"``, or ``"table4"``, ``"table3"`` or ``"table2"`` for uneven levels.
        group_size: input channels that share a scale; 0 means one scale per output channel.
        offsets: whether each group has an offset too, ``W = (q + offset) * scale``.
        scale_dtype: the type of scales, and of int8's offsets; int4's are int8. For mxfp4 it is
            uint8, `b` for ``2 ** (b - 127)``, for nvfp4 float8_e4m3fn, and for tables int8.
        activations: ``"float"``, or what they are quantized to as they arrive: ``"int8"`` for
            all but 8-bit floats, and ``"fp8"``, with a scale per 128 channels, for fp8 weights.
        per_token: int8 activations get one scale per token instead of one per 32 channels.
        static: int8 activations have a stored scale and offset, as some checkpoints give them.
        ordered: groups are runs of the input channels in a stored order (GPTQ's ``g_idx``).
        name: the string that `parse` turns back into this scheme.
    """

    weights: str = "int8"
    group_size: int = 0
    offsets: bool = False
    scale_dtype: torch.dtype = torch.float32
    activations: str = "float"
    per_token: bool = False
    static: bool = False
    ordered: bool = False
    name: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.weights not in list(CODINGS):
            raise ValueError(f"weights: expected one of {list(CODINGS)}, got {self.weights!r}")
        coding = self.coding
        scale_dtypes = [coding.scale_dtype] if coding.fixed_scales else list(_SCALE_DTYPES.values())
        for option, allowed in (
            ("activations", list(coding.presets.values())),
            ("offsets", [False, True] if coding.integer else [False]),
            ("ordered", [False, True] if coding.integer else [False]),
            ("static", [False, True] if coding.integer else [False]),
            ("scale_dtype", scale_dtypes),
        ):
            if getattr(self, option) not in allowed:
                raise ValueError(
                    f"{option}: expected one of {allowed}, got {getattr(self, option)!r}"
                )
        if not isinstance(self.group_size, int) or self.group_size < 0:
            raise ValueError(f"group_size: expected 0 or a positive int, got {self.group_size!r}")
        if self.activations == "int8" and not coding.meets_int8(self.group_size):
            raise ValueError(
                f"group_size: int8 activations need a multiple of {BLOCK}, got {self.group_size}"
            )
        if coding.fixed_scales and self.group_size != (size := coding.group_size):
            raise ValueError(
                f"group_size: expected {size} for {self.weights}, got {self.group_size}"
            )
        for option in ("per_token", "static"):
            if getattr(self, option) and self.activations != "int8":
                raise ValueError(f"{option}: applies to int8 activations only")
        if self.per_token and self.static:
            raise ValueError("per_token: expected False with a static scale")
        object.__setattr__(self, "name", self._spell())

    @staticmethod
    def parse(scheme: str | Scheme) -> Scheme:
        """Read a preset and its options, as in ``"w8a8-token"`` or ``"w4a16-g128-asym"``."""
        if isinstance(scheme, Scheme):
            return scheme
        if not isinstance(scheme, str):
            raise TypeError(f"scheme: expected a name such as 'w4a8' or a Scheme, got {scheme!r}")
        # A compiler would warn about the cache.
        return _parse(scheme) if torch.compiler.is_compiling() else _parse_once(scheme)

    @property
    def bits(self) -> int:
        """Bits in one weight's code."""
        return self.coding.bits

    @property
    def coding(self) -> Coding:
        """The row of qmoe's table of codings for `weights`. Its fields are not public."""
        return CODINGS[self.weights]

    def __str__(self) -> str:
        return self.name

    def _spell(self) -> str:
        preset = self.coding
        words = [name for name, kind in preset.presets.items() if kind == self.activations]
        if self.group_size != preset.group_size:
            words.append(f"g{self.group_size}" if self.group_size else "channel")
        if self.offsets:
            words.append("asym")
        if self.scale_dtype != preset.scale_dtype:
            words += [word for word, dtype in _SCALE_DTYPES.items() if dtype == self.scale_dtype]
        flags = {"token": self.per_token, "static": self.static, "ordered": self.ordered}
        words += [word for word, is_set in flags.items() if is_set]
        return "-".join(words)


_OPTIONS: dict[str, tuple[str, Any]] = {
    "channel": ("group_size", 0),
    "asym": ("offsets", True),
    "token": ("per_token", True),
    "static": ("static", True),
    "ordered": ("ordered", True),
    **{word: ("scale_dtype", dtype) for word, dtype in _SCALE_DTYPES.items()},
}


def _parse(name: str) -> Scheme:
    *others, last = _PRESETS
    unknown = ValueError(
        f"unknown scheme {name!r}: expected {', '.join(others)} or {last}, "
        f"optionally followed by -g<size>, -{', -'.join(_OPTIONS)}"
    )
    preset, *words = name.lower().split("-")
    if "table" in words and f"{preset}-table" in _PRESETS:
        preset, words = f"{preset}-table", [word for word in words if word != "table"]
    if preset not in _PRESETS:
        raise unknown
    weights, activations = _PRESETS[preset]
    options: dict[str, Any] = {}
    for word in words:
        # No regular expression, which torch 2.10's compiler cannot trace.
        if word[:1] == "g" and word[1:].isdecimal() and word[1] in "123456789":
            option, value = "group_size", int(word[1:])
        elif word in _OPTIONS:
            option, value = _OPTIONS[word]
        else:
            raise unknown
        if options.setdefault(option, value) != value:
            raise ValueError(f"scheme {name!r} sets {option} twice")
    coding = CODINGS[weights]
    options = {"group_size": coding.group_size, "scale_dtype": coding.scale_dtype, **options}
    return Scheme(weights=weights, activations=activations, **options)


_parse_once = functools.lru_cache(maxsize=256)(_parse)
