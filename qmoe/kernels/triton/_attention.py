"""Rotary attention over a cache: one kernel turns and appends, and one attends."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.devices import index_tensor
from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._launch import Constants, block_for, dense, launch
from qmoe.kernels.triton._numbers import INFINITY
from qmoe.kernels.triton._softmax import (
    Partial,
    absorb,
    add_scores,
    empty_partial,
    leave,
    merge,
    own_split,
)

_HEADS_AT_ONCE = tl.constexpr(8)


@dataclass(frozen=True)
class Shape(Constants):
    """A tile's rows are tokens times the heads that share a key head."""

    heads: int
    kv_heads: int
    dim: int
    window: int
    pairs: int
    rows: int
    key_block: int
    step: int


def attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    frequencies: Tensor,
    sinks: Tensor | None,
    slots: Sequence[int] | Tensor,
    starts: Sequence[int] | Tensor,
    scale: float,
    window: int | None,
) -> None:
    batch, length, heads, dim = q.shape
    count, kv_heads, capacity, _ = keys.shape
    slots, starts = (
        t.contiguous() if isinstance(t, Tensor) else index_tensor(t, q.device)
        for t in (slots, starts)
    )
    light = q.dtype == keys.dtype == values.dtype == torch.bfloat16
    rows = length * heads // kv_heads
    side = 64 if light else 32  # fp32 operands take four times the shared memory
    step = block_for(dim, 16) if dim <= 128 else 64
    blocks = 16 if rows <= 16 else side, side, step
    shape = Shape(heads, kv_heads, dim, window or 0, block_for(dim // 2), *blocks)
    turned = q.new_empty(q.shape, dtype=torch.bfloat16 if light else torch.float32)
    cache = keys, values, slots, starts, count, capacity, length

    grid = batch * length, ceil_div(heads, _HEADS_AT_ONCE.value)
    launch(_append, grid, turned, *map(dense, (q, k, v, frequencies)), *cache, shape)
    programs = batch * kv_heads * ceil_div(rows, shape.rows)
    partial = empty_partial(out, programs, min(capacity, window or capacity))
    split_grid = programs, partial.peak.shape[1], ceil_div(dim, shape.step)
    launch(_attend, split_grid, turned, partial, *cache, scale, shape, num_stages=2)
    merge(out, partial, sinks)


@triton.jit
def _place(
    slots: tl.tensor,
    starts: tl.tensor,
    b: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's slot and start, and whether its new tokens fit there."""
    slot, start = tl.load(slots + b).to(tl.int64), tl.load(starts + b).to(tl.int64)
    return slot, start, (slot >= 0) & (slot < count) & (start >= 0) & (start <= capacity - length)


@triton.jit
def _turn(
    target: tl.tensor, source: tl.tensor, angles: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    a = tl.load(source, mask).to(tl.float32)
    b = tl.load(source + HALF, mask).to(tl.float32)
    cos, sin = tl.cos(angles), tl.sin(angles)
    tl.store(target, a * cos - b * sin, mask)
    tl.store(target + HALF, b * cos + a * sin, mask)


@triton.jit(do_not_specialize=["count", "capacity", "length"])
def _append(
    turned: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    frequencies: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
) -> None:
    HALF: tl.constexpr = S.dim // 2
    token = tl.program_id(0).to(tl.int64)
    slot, start, fits = _place(slots, starts, token // length, count, capacity, length)
    position = start + token % length
    h = (tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE))[:, None]
    i = tl.arange(0, S.pairs)[None, :]
    angles = position.to(tl.float32) * tl.load(frequencies + i, i < HALF, other=0)

    at = (token * S.heads + h) * S.dim + i
    _turn(turned + at, q + at, angles, (h < S.heads) & (i < HALF), HALF)
    at, mask = (token * S.kv_heads + h) * S.dim + i, (h < S.kv_heads) & (i < HALF) & fits
    cached = ((slot * S.kv_heads + h) * capacity + position) * S.dim + i
    _turn(keys + cached, k + at, angles, mask, HALF)
    for half in tl.static_range(2):
        part = tl.load(v + at + half * HALF, mask).to(tl.float32)
        tl.store(values + cached + half * HALF, part, mask)


@triton.jit(do_not_specialize=["count", "capacity", "length"])
def _attend(
    q: tl.tensor,
    out: Partial,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = S.heads // S.kv_heads
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    rows = length * SHARING
    tiles = tl.cdiv(rows, S.rows)
    b, kv_head = program // tiles // S.kv_heads, program // tiles % S.kv_heads
    lanes = program % tiles * S.rows + tl.arange(0, S.rows)
    row = tl.minimum(lanes, rows - 1)
    heads = (b * length + row // SHARING) * S.heads + kv_head * SHARING + row % SHARING
    column = tl.program_id(2) * S.step + tl.arange(0, S.step)

    slot, start, fits = _place(slots, starts, b, count, capacity, length)
    position = start + row // SHARING
    oldest = position - S.window + 1 if S.window > 0 else position * 0
    stop = tl.where(fits, tl.max(position) + 1, 0)
    first, blocks = own_split(tl.maximum(tl.min(oldest), 0), stop, split, splits, S.key_block)

    mixed = tl.zeros((S.rows, S.step), tl.float32)
    peak, total = tl.full((S.rows,), -INFINITY, tl.float32), tl.zeros((S.rows,), tl.float32)
    for block in range(blocks):
        j = first + block * S.key_block + tl.arange(0, S.key_block)
        at = ((slot * S.kv_heads + kv_head) * capacity + j) * S.dim
        scores = tl.zeros((S.rows, S.key_block), tl.float32)
        scores = add_scores(scores, q + heads * S.dim, keys + at, j < stop, S.dim, S.step)
        seen = (j[None, :] <= position[:, None]) & (j[None, :] >= oldest[:, None])
        scores = tl.where(seen, scores * scale, -INFINITY)
        mask = (j < stop)[:, None] & (column < S.dim)[None, :]
        v = tl.load(values + at[:, None] + column[None, :], mask, other=0)
        mixed, peak, total = absorb(mixed, peak, total, scores, v, q.dtype.element_ty)
    leave(out, heads * splits + split, lanes < rows, column, (mixed, peak, total), ~fits, S.dim)
