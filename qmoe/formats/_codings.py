"""The table of codings. A new one is a row here, a type in C++ and a decoder in Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from qmoe.formats._minifloats import (
    FP4_MAX,
    FP8_MAX,
    HIFLOAT8_FINEST,
    decode_e2m1,
    decode_hifloat8,
    encode_e2m1,
    encode_hifloat8,
)
from qmoe.formats._packing import pack_int4, unpack_int4
from qmoe.formats._tables import BLOCK, decode_levels, encode_levels, pack_blocks, unpack_blocks

FP8_BLOCK = 128  # the run of channels that share a scale in FP8 activations


@dataclass(frozen=True, kw_only=True)
class Coding:
    """One way to code weights: all that follows from `Scheme.weights`.

    Attributes:
        presets: the schemes that go by a name of their own, and the activations of each.
        storage: the dtype of `QuantWeight.codes`.
        zero_byte: what the codes of a weight of zeros are filled with.
        integer: whether it can have offsets, an order, and a static scale for its activations.
        element, word_element, scale_element: the kernels' names for a code, for one in Ascend's
            int32 words if it can be packed so, and for a scale.
        encode, decode: between values, in units of the scale, and one code for each. `encode`
            saturates, and may overwrite its argument.
        pack, unpack: between those codes and `storage`. `unpack` takes the length of a row too.
        largest: the value that a group's peak is scaled to.
        peak_codes, finer_peak_codes: where symmetric rounding tries to put a group's signed peak
            instead, without data and in GPTQ.
        reaches: how much of a group's range GPTQ tries to cover. Without any it keeps the scales.
        group_size, scale_dtype: those of the presets, and of every scheme if `fixed_scales`.
        offset_dtype: if it is not that of the scales.
        row_scale: the dtype of a scale for each row, if one multiplies those of the groups.
        levels: the values of its codes, if they come from a table. Its rows are whole blocks.
        square_groups: whether rounding gives `group_size` rows the same scales.
    """

    presets: dict[str, str]
    bits: int
    storage: torch.dtype
    zero_byte: int = 0
    integer: bool = False
    element: str
    word_element: str | None = None
    scale_element: str = "float"
    encode: Callable[[Tensor], Tensor]
    decode: Callable[[Tensor], Tensor] = lambda codes: codes.float()
    pack: Callable[[Tensor], Tensor] = lambda codes: codes
    unpack: Callable[[Tensor, int], Tensor] = lambda codes, count: codes
    largest: float
    peak_codes: tuple[float, ...] = ()
    finer_peak_codes: tuple[float, ...] = ()
    reaches: tuple[float, ...] = ()
    group_size: int = 0
    scale_dtype: torch.dtype = torch.float32
    fixed_scales: bool = False
    offset_dtype: torch.dtype | None = None
    row_scale: torch.dtype | None = None
    levels: tuple[int, ...] = ()
    square_groups: bool = False

    @property
    def restores_energy(self) -> bool:
        """Whether its rounding shrinks a row so much that the row's scale has to undo it."""
        return self.bits < 4

    def meets_int8(self, group_size: int) -> bool:
        """Whether the integer kernels take it in such groups. They know nvfp4's half blocks."""
        return "int8" in self.presets.values() and (self.fixed_scales or group_size % BLOCK == 0)


def _fp4(
    name: str,
    group_size: int,
    scale_dtype: torch.dtype,
    scale_element: str,
    reaches: tuple[float, ...],
    row_scale: torch.dtype | None = None,
) -> Coding:
    """E2M1 codes. They are sparse at the top, so a reach above 1 may be better."""
    return Coding(
        presets={name: "float", f"{name}a8": "int8"},
        bits=4,
        storage=torch.uint8,
        element="fp4",
        word_element="fp4",
        scale_element=scale_element,
        encode=encode_e2m1,
        decode=decode_e2m1,
        pack=lambda codes: pack_int4(codes.to(torch.int8) - 8),  # which adds the 8 again
        unpack=lambda codes, count: unpack_int4(codes, count) + 8,
        largest=FP4_MAX,
        reaches=reaches,
        group_size=group_size,
        scale_dtype=scale_dtype,
        fixed_scales=True,
        row_scale=row_scale,
    )


def _table(name: str, levels: tuple[int, ...], peak_codes: tuple[float, ...]) -> Coding:
    """Levels that are dense near zero, as weights are.

    They are lopsided too: a scale may be negative, so a group's peak needs only one far level.
    """
    bits = len(levels).bit_length() - 1
    return Coding(
        presets={name.format(8): "int8", name.format(16): "float"},
        bits=bits,
        storage=torch.uint8,
        element=f"table{bits}",
        scale_element="int8",
        encode=partial(encode_levels, levels),
        decode=partial(decode_levels, levels),
        pack=partial(pack_blocks, bits),
        unpack=partial(unpack_blocks, bits),
        largest=-levels[0],
        peak_codes=peak_codes[:5],
        finer_peak_codes=peak_codes,
        reaches=(1.0,),
        group_size=BLOCK,
        scale_dtype=torch.int8,
        fixed_scales=True,
        row_scale=torch.bfloat16,
        levels=levels,
    )


CODINGS = {
    "int8": Coding(
        presets={"w8a8": "int8", "w8a16": "float"},
        bits=8,
        storage=torch.int8,
        integer=True,
        element="int8",
        encode=lambda units: units.round_().clamp_(-128, 127),
        pack=lambda codes: codes.to(torch.int8),
        largest=127,
        reaches=(1.0, 0.99, 0.98, 0.97),
    ),
    "int4": Coding(
        presets={"w4a8": "int8", "w4a16": "float"},
        bits=4,
        storage=torch.uint8,
        zero_byte=0x88,
        integer=True,
        element="int4",
        word_element="int4_signed",
        encode=lambda units: units.round_().clamp_(-8, 7),
        pack=lambda codes: pack_int4(codes.to(torch.int8)),
        unpack=unpack_int4,
        largest=7,
        peak_codes=(-8.0, -7.0, -7.5, -8.5, -9.0),
        finer_peak_codes=tuple(-6.6 - 0.25 * i for i in range(13)),
        reaches=(1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8, 0.7),
        group_size=BLOCK,
        scale_dtype=torch.bfloat16,  # rather than fp16: no weight is too small or too large for it
        offset_dtype=torch.int8,  # wider ones would make small groups 8% larger than their file
    ),
    "fp8": Coding(
        presets={"fp8": "float", "fp8a8": "fp8"},
        bits=8,
        storage=torch.float8_e4m3fn,
        element="fp8",
        encode=lambda units: units.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn),
        largest=FP8_MAX,
        group_size=128,
        square_groups=True,
    ),
    "hif8": Coding(
        presets={"hif8": "float"},
        bits=8,
        storage=torch.uint8,
        element="hif8",
        encode=lambda units: encode_hifloat8(units, saturate=True),
        decode=decode_hifloat8,
        largest=HIFLOAT8_FINEST,
    ),
    "mxfp4": _fp4("mxfp4", 32, torch.uint8, "e8m0", (1.0, 2.0)),
    "nvfp4": _fp4(
        "nvfp4", 16, torch.float8_e4m3fn, "fp8", (1.0, 0.9, 1.1, 1.35, 1.5), torch.float32
    ),
    "table4": _table(
        "w4a{}-table",
        (-31, -24, -19, -15, -11, -8, -5, -2, 0, 3, 5, 8, 11, 15, 20, 26),
        (-31, -33.5, -29.5, -25, 26.5, 25, 28, -32, -28),
    ),
    "table3": _table(
        "w3a{}", (-15, -9, -5, -2, 1, 4, 8, 13), (-16.5, -14.5, -19, 15, 13, 17.5, -15.5)
    ),
    "table2": _table("w2a{}", (-15, -5, 2, 10), (-19.5, -16, -25.5, 18, 15, -22)),
}
