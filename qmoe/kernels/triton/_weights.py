"""Reading a stack of weights in place: its codes, its scales, or both as floats."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import (
    QuantWeight,
    Weight,
    codes_of,
    element_of,
    group_width,
    packing_of,
    words_to_bytes,
)
from qmoe.kernels.triton._launch import Constants, as_bytes, dense
from qmoe.kernels.triton._numbers import decode


class Stack(NamedTuple):
    codes: Tensor
    scale: Tensor | None
    offset: Tensor | None
    row_scale: Tensor | None


@dataclass(frozen=True)
class Form(Constants):
    """What a kernel is compiled for: ``[count, n, k]``, with a scale for each `group` along k."""

    coding: str
    scale_coding: str
    count: int
    n: int
    k: int
    group: int
    groups: int
    matrix_stride: int
    row_stride: int
    column_stride: int
    nibbles: bool
    packed_rows: bool  # a byte holds the nibbles of two rows, not of two columns
    table_bits: int  # of codes that stand for a table's levels, or 0
    levels: tuple[int, ...]  # those, as the bytes of int32 words


def describe(weight: Weight) -> tuple[Stack, Form]:
    """A matrix counts as a stack of one."""
    codes, (n, k), group = codes_of(weight), weight.shape[-2:], group_width(weight)
    codes = codes if codes.ndim == 3 else codes[None]
    packing = packing_of(codes, k)
    if packed_rows := packing == "words along N":
        codes = words_to_bytes(codes.mT, signed=False).mT
    elif packing == "words":
        codes = words_to_bytes(codes, signed=False)
    stack, scale_coding, nibbles = Stack(codes, None, None, None), "float", False
    table: tuple[int, tuple[int, ...]] = 0, ()
    if isinstance(weight, QuantWeight):
        coding = weight.scheme.coding
        scale_coding, nibbles = coding.scale_element, coding.bits == 4 and not coding.levels
        if coding.levels:
            codes = codes.contiguous().view(torch.int32)
            table = coding.bits, tuple(array("i", array("b", coding.levels).tobytes()))
        tables = as_bytes(weight.scale), weight.offset, weight.row_scale
        stack = Stack(as_bytes(codes), *map(dense, tables))
    matrix, row, column = codes.stride()
    sizes = len(codes), n, k, group, ceil_div(k, group), matrix, row, column
    element = "int8" if table[0] else element_of(weight)
    return stack, Form(element, scale_coding, *sizes, nibbles, packed_rows, *table)


@triton.jit
def _load(
    w: Stack, g: tl.tensor, row: tl.tensor, column: tl.tensor, mask: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    at = g * W.matrix_stride + row * W.row_stride + column.to(tl.int64) * W.column_stride
    return tl.load(w.codes + at, mask, other=0)


@triton.jit
def _levels(
    w: Stack, g: tl.tensor, n: tl.tensor, block: tl.tensor, place: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """int8: what the code at `place` of a table's block stands for. See `formats/_tables.py`."""
    BITS: tl.constexpr = W.table_bits
    words, spare = w.codes + g * W.matrix_stride + n * W.row_stride + block * BITS, 0
    nibbles = tl.zeros((words + place).shape, tl.int32)
    for i in tl.static_range(BITS):
        word = tl.load(words + i, block < W.groups, other=0)
        nibbles = tl.where(place // 8 == i, word, nibbles)
        if BITS == 2:
            nibbles = tl.where(place // 8 == i + 2, word >> 2, nibbles)
        elif BITS == 3:
            spare |= (word >> (3 - i)) & (0x11111111 << i)
    if BITS == 3:
        nibbles = tl.where(place // 8 == 3, spare, nibbles)
    codes = (nibbles >> (place % 8 * 4)) & (2**BITS - 1)
    four = tl.full(codes.shape, W.levels[0], tl.int32)
    for i in tl.static_range(1, 2**BITS // 4):
        four = tl.where(codes >> 2 == i, W.levels[i], four)
    return (four >> ((codes & 3) * 8)).to(tl.int8)


@triton.jit
def load_codes(
    w: Stack, g: tl.tensor, n: tl.tensor, first: tl.tensor, W: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Of rows `n`, the codes of `STEP` columns from `first` on, nibbles still in their bytes.

    A table's come as its levels, and are int8 codes from then on.
    """
    PER_BYTE: tl.constexpr = 2 if W.nibbles else 1
    column = first // PER_BYTE + tl.arange(0, STEP // PER_BYTE)[None, :]
    if W.table_bits:
        tl.static_assert(STEP == 32)
        codes = _levels(w, g, n, first // STEP, tl.arange(0, STEP)[None, :], W)
    else:
        codes = _load(w, g, n, column, column < (W.k + PER_BYTE - 1) // PER_BYTE, W)
    return codes


@triton.jit
def _of_group(
    table: tl.tensor, g: tl.tensor, n: tl.tensor, k: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """The entry for column `k` of row `n`. Beyond the last column it is 0, or that of the row."""
    if W.groups == 1:
        entries = tl.load(table + g * W.n + n)
    else:
        entries = tl.load(table + (g * W.n + n) * W.groups + k // W.group, k < W.k, other=0)
    return entries


@triton.jit
def load_scale(w: Stack, g: tl.tensor, n: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return decode(_of_group(w.scale, g, n, k, W), W.scale_coding)


@triton.jit
def load_offset(w: Stack, g: tl.tensor, n: tl.tensor, k: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return _of_group(w.offset, g, n, k, W).to(tl.float32)


@triton.jit
def dequantized(
    w: Stack, g: tl.tensor, n: tl.tensor, k: tl.tensor, W: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    """``W[g, n, k]`` as `as_float` defines it. `n` must be in range; `k` may lie beyond it."""
    mask = k < W.k
    if W.table_bits:
        codes = _levels(w, g, n, k // 32, (k % 32).to(tl.int32), W)
    elif not W.nibbles:
        codes = _load(w, g, n, k, mask, W)
    elif W.packed_rows:
        codes = (_load(w, g, n // 2, k, mask, W) >> (n % 2 * 4).to(tl.uint8)) & 15
    else:
        codes = (_load(w, g, n, k // 2, mask, W) >> (k % 2 * 4).to(tl.uint8)) & 15
    if W.coding == "float":
        values = codes if tl.float32 == ROUNDING else codes.to(tl.float32).to(ROUNDING)
    else:
        q = decode(codes, W.coding)
        if w.offset is not None:
            q += load_offset(w, g, n, k, W)
        if tl.float16 == ROUNDING:
            q = q.to(tl.float16).to(tl.float32)
        scale = load_scale(w, g, n, k, W)
        if w.row_scale is not None:
            scale *= tl.load(w.row_scale + g * W.n + n)
        values = (q * scale).to(ROUNDING)
    return values
