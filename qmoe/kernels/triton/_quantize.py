"""Quantizing whole rows, after SwiGLU or as they are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._groups import group_bounds
from qmoe.kernels.triton._launch import await_inputs, block_for, dense, launch
from qmoe.kernels.triton._numbers import (
    INFINITY_BITS,
    Clamp,
    nan_where,
    nearest_int8,
    scales_for,
    size_bits,
    swiglu,
)


class Source(NamedTuple):
    x: Tensor
    smooth: Tensor | None
    offsets: Tensor | None
    weight_scale: Tensor | None
    bias: Any  # a tensor here, and a pointer in the kernel
    x_scale: Tensor | None


@dataclass(frozen=True)
class Recipe(Clamp):
    width: int
    groups: int
    gate: str
    scaling: str
    largest: int
    rows: int
    block: int


def quantize(
    out: tuple[Tensor, Tensor],
    x: Tensor,
    smooth: Tensor | None = None,
    offsets: Tensor | None = None,
    ends: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    gate: str = "none",
    scaling: str = "dynamic",
    clamp: Sequence[float] = (math.inf, 1.0, 0.0),
) -> None:
    width, count = x.shape[-1] // (1 if gate == "none" else 2), out[1].numel()
    block, largest = block_for(width, 32, 2048), 7 if out[0].dtype == torch.uint8 else 127
    rows, groups = (max(1, 1024 // block), 1) if ends is None else (1, len(ends))
    limit, alpha, up_bias = clamp
    recipe = Recipe(limit, alpha, up_bias, width, groups, gate, scaling, largest, rows, block)
    source = Source(x.contiguous(), *map(dense, (smooth, offsets, weight_scale, bias, x_scale)))
    grid = (ceil_div(count, rows),)
    # A fused multiply-add would tip some values over a rounding boundary.
    launch(_quantize, grid, *out, source, dense(ends), count, recipe, enable_fp_fusion=False)


@triton.jit
def _operand(
    s: Source, m: tl.tensor, g: tl.tensor, column: tl.tensor, mask: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    STRIDE: tl.constexpr = R.width if R.gate == "none" else 2 * R.width
    x = tl.load(s.x + m * STRIDE + column, mask, other=0)
    if s.weight_scale is not None:
        at, grouped = g * STRIDE + column, mask & (g < R.groups)
        if s.bias is not None and s.bias.dtype.element_ty == tl.int32:
            x = x.to(tl.int64) + tl.load(s.bias + at, grouped, other=0)
        x = x.to(tl.float32) * tl.load(s.weight_scale + at, grouped, other=0).to(tl.float32)
        if s.x_scale is not None:
            x *= tl.load(s.x_scale + m, grouped, other=0).to(tl.float32)
        if s.bias is not None and s.bias.dtype.element_ty != tl.int32:
            x += tl.load(s.bias + at, grouped, other=0).to(tl.float32)
    return x.to(tl.float32)


@triton.jit
def _values(
    s: Source, m: tl.tensor, g: tl.tensor, i: tl.tensor, mask: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    if R.gate == "none":
        t = _operand(s, m, g, i, mask, R)
    else:
        u = _operand(s, m, g, 2 * i if R.gate == "even" else i, mask, R)
        v = _operand(s, m, g, 2 * i + 1 if R.gate == "even" else i + R.width, mask, R)
        t = swiglu(v, u, R) if R.gate == "second" else swiglu(u, v, R)
    at, grouped = g * R.width + i, mask & (g < R.groups)
    if s.smooth is not None:
        smooth = tl.load(s.smooth + at, grouped, other=1).to(tl.float32)
        t = tl.div_rn(t, smooth) if R.scaling == "static_divisor" else t * smooth
    if s.offsets is not None:
        t += tl.load(s.offsets + at, grouped, other=0).to(tl.float32)
    return tl.where(mask, t, 0.0)


@triton.jit(do_not_specialize=["count"])
def _quantize(
    codes: tl.tensor,
    scales: tl.tensor,
    s: Source,
    ends: tl.tensor,
    count: tl.tensor,
    R: tl.constexpr,
) -> None:
    """Two passes over each row, the second from the cache."""
    await_inputs()
    first = tl.program_id(0).to(tl.int64) * R.rows
    m, lanes = (first + tl.arange(0, R.rows))[:, None], tl.arange(0, R.block)[None, :]
    g, largest = m * 0, tl.zeros((R.rows, 1), tl.int32)
    if ends is not None:  # then a program has one row
        _, stops, bad = group_bounds(ends, count, R.groups)
        g += tl.sum((stops <= first).to(tl.int64))
        largest = tl.where(bad, INFINITY_BITS, largest)
    for start in range(0, R.width, R.block):
        t = _values(s, m, g, start + lanes, (m < count) & (start + lanes < R.width), R)
        largest = tl.maximum(largest, tl.max(size_bits(t), 1, keep_dims=True))

    if R.scaling == "dynamic" or R.scaling == "dynamic_multiplier":
        multiplier, scale = scales_for(largest, R.largest)
        if R.scaling == "dynamic_multiplier":
            scale = tl.where(multiplier > 0, multiplier, scale)
    else:
        multiplier = (largest < INFINITY_BITS).to(tl.float32)
        scale = nan_where(largest >= INFINITY_BITS, multiplier)
    tl.store(scales + m, scale, m < count)

    for start in range(0, R.width, R.block):
        mask = (m < count) & (start + lanes < R.width)
        q = nearest_int8(_values(s, m, g, start + lanes, mask, R) * multiplier, R.largest)
        if R.largest == 127:
            tl.store(codes + m * R.width + start + lanes, q, mask)
        else:
            BYTES: tl.constexpr = (R.width + 1) // 2
            nibbles = tl.where(mask, q + 8, 0).to(tl.uint8)
            low, high = tl.split(tl.reshape(nibbles, (R.rows, R.block // 2, 2)))
            byte = start // 2 + tl.arange(0, R.block // 2)[None, :]
            tl.store(codes + m * BYTES + byte, low | (high << 4), (m < count) & (byte < BYTES))
