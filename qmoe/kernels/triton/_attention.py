"""Rotary attention over a cache: one kernel rotates and appends, and one attends.

For an int8 cache the first leaves keys and values in scratch memory, and a third quantizes them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels._arguments import AttentionForm, as_rows
from qmoe.kernels.triton._int8_cache import hadamard, load_scales, store_rows
from qmoe.kernels.triton._launch import Constants, await_inputs, block_for, dense, launch, scratch
from qmoe.kernels.triton._numbers import INFINITY, nan_where, store_rounded
from qmoe.kernels.triton._softmax import (
    Partial,
    absorb,
    add_scores,
    empty_partial,
    merge,
    own_split,
    store_partial,
)

_HEADS_AT_ONCE = tl.constexpr(8)


@dataclass(frozen=True)
class Shape(Constants):
    """A tile's rows are tokens times the heads that share a key head."""

    heads: int
    kv_heads: int
    dim: int
    pitch: int  # of the cache's rows, which is more than `dim` if they hold int8 and a scale
    window: int
    pairs: int  # that RoPE rotates
    pair_block: int
    paged: bool  # a sequence has several blocks, or wraps around in its one
    rolling: bool
    rows: int
    key_block: int
    step: int


class Heads(NamedTuple):
    """Queries or keys. With a `weight`, each head first takes an RMS norm, and fills `normed`.

    Only then do they have a `pitch`, from one head to the next, and an `offset` for the weight.
    """

    data: Any
    pitch: int | None = None
    weight: Any = None
    eps: float | None = None
    offset: float | None = None
    normed: Any = None


def normed_heads(out: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Heads:
    return Heads(*as_rows(x), weight.contiguous(), float(eps), float(offset), out)


def attention(out: Tensor, q: Tensor, k: Tensor, v: Tensor, *cache_and_form: Any) -> None:
    attend(out, Heads(q.contiguous()), Heads(k.contiguous()), v, *cache_and_form)


def attend(
    out: Tensor,
    q: Heads,
    k: Heads,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    frequencies: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    starts: Tensor,
    form: AttentionForm,
) -> None:
    batch, length, heads, dim = out.shape
    count, kv_heads, size, pitch = keys.shape
    coded = keys.dtype == torch.int8
    light = out.dtype == torch.bfloat16 and (coded or out.dtype == keys.dtype == values.dtype)
    rows, width = length * heads // kv_heads, table.shape[1]
    side = 64 if light else 32  # fp32 operands take four times the shared memory
    step = block_for(dim, 16) if dim <= 128 else 64
    rope = frequencies.shape[0], block_for(dim // 2)
    places = width > 1 or form.rolling, form.rolling
    blocks = 16 if rows <= 16 else side, 32 if coded else side, step  # 64 keys of int8 would spill
    shape = Shape(heads, kv_heads, dim, pitch, form.window or 0, *rope, *places, *blocks)
    rotated = scratch(out, out.shape, torch.bfloat16 if light else torch.float32)
    cache = keys, values, dense(table), dense(starts), count, size, width, length

    grid = batch * length, ceil_div(heads, _HEADS_AT_ONCE.value)
    inputs = q, k, Heads(v.contiguous()), dense(frequencies)
    if coded:
        floats = [scratch(out, size, torch.float32) for size in (out.shape, v.shape, v.shape)]
        launch(_append, grid, floats[0], *inputs, *floats[1:], *cache[2:], form.amplitude, shape)
        launch(_quantize, grid, rotated, *floats, *cache, shape)
    else:
        launch(_append, grid, rotated, *inputs, *cache, form.amplitude, shape)
    programs = batch * kv_heads * ceil_div(rows, shape.rows)
    partial = empty_partial(out, programs, min(width * size, form.window or width * size))
    split_grid = programs, partial.peak.shape[1], ceil_div(dim, shape.step)
    options = {"num_warps": 4 if light or shape.rows == 16 else 8, "num_stages": 2}
    launch(_attend, split_grid, rotated, partial, *cache, form.scale, shape, **options)
    merge(out, partial, sinks)


@triton.jit
def _start(
    starts: tl.tensor, b: tl.tensor, room: tl.tensor, length: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's length so far, and whether its new tokens fit."""
    start = tl.load(starts + b).to(tl.int64)
    kept = tl.minimum(start, S.window - 1) if S.rolling else start
    return start, (start >= 0) & (kept <= room - length)


@triton.jit
def _block(
    blocks: tl.tensor, position: tl.tensor, size: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Which of a sequence's `blocks` holds a position, and where in it."""
    position = tl.maximum(position, 0)
    return tl.load(blocks + position // size % width).to(tl.int64), position % size


@triton.jit
def _new_rows(
    table: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's token, its position and heads, their offsets in the cache, and if they fit."""
    token = tl.program_id(0).to(tl.int64)
    b = token // length
    start, fits = _start(starts, b, size.to(tl.int64) * width, length, S)
    position = start + token % length
    block, place = _block(table + b * width, position, size, width)
    h = (tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE))[:, None]
    cached = ((block * S.kv_heads + h) * size + place) * S.pitch
    return token, position, h, cached, fits & (block >= 0) & (block < count)


@triton.jit
def _norm_factor(x: Heads, head: tl.tensor, real: tl.tensor, S: tl.constexpr) -> tl.tensor:
    factor = tl.full(head.shape, 1.0, tl.float32)
    if x.weight is not None:
        i = tl.arange(0, 2 * S.pair_block)[None, :]
        values = tl.load(x.data + head * x.pitch + i, real & (i < S.dim), other=0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(values * values, 1)[:, None] / S.dim + x.eps)
    return factor


@triton.jit
def _channels(
    x: Heads, head: tl.tensor, i: tl.tensor, mask: tl.tensor, by: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if x.weight is None:
        values = tl.load(x.data + head * S.dim + i, mask).to(tl.float32)
    else:
        weight = tl.load(x.weight + tl.broadcast_to(i, mask.shape), mask).to(tl.float32) + x.offset
        values = tl.load(x.data + head * x.pitch + i, mask).to(tl.float32) * by * weight
        values = store_rounded(x.normed + head * S.dim + i, values, mask)
    return values


@triton.jit
def _move(
    target: tl.tensor,
    x: Heads,
    head: tl.tensor,
    real: tl.tensor,
    placed: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    PAIRS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Copy the `real` heads among `head`, if they are `placed`, and rotate their first pairs."""
    i, factor = tl.arange(0, S.pair_block)[None, :], _norm_factor(x, head, real, S)
    if PAIRS > 0:
        mask = real & (i < PAIRS)
        a = _channels(x, head, i, mask, factor, S)
        b = _channels(x, head, i + PAIRS, mask, factor, S)
        tl.store(target + i, a * cos - b * sin, mask & placed)
        tl.store(target + i + PAIRS, b * cos + a * sin, mask & placed)
    if S.dim > 2 * PAIRS:
        rest = tl.arange(0, 2 * S.pair_block)[None, :] + 2 * PAIRS
        inside = real & (rest < S.dim)
        tl.store(target + rest, _channels(x, head, rest, inside, factor, S), inside & placed)


@triton.jit(do_not_specialize=["count", "size", "width", "length"])
def _append(
    rotated: tl.tensor,
    q: Heads,
    k: Heads,
    v: Heads,
    frequencies: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    amplitude: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    token, position, h, cached, placed = _new_rows(table, starts, count, size, width, length, S)
    i = tl.arange(0, S.pair_block)[None, :]
    angles = position.to(tl.float32) * tl.load(frequencies + i, i < S.pairs, other=0)
    cos, sin = tl.cos(angles) * amplitude, tl.sin(angles) * amplitude

    head = token * S.heads + h
    _move(rotated + head * S.dim, q, head, h < S.heads, h >= 0, cos, sin, S.pairs, S)
    head = token * S.kv_heads + h
    if S.pitch > S.dim:
        cached = head * S.dim
    _move(keys + cached, k, head, h < S.kv_heads, placed, cos, sin, S.pairs, S)
    _move(values + cached, v, head, h < S.kv_heads, placed, cos, sin, 0, S)


@triton.jit(do_not_specialize=["count", "size", "width", "length"])
def _quantize(
    mixed: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    RUN: tl.constexpr = S.dim & -S.dim
    token, _, h, cached, placed = _new_rows(table, starts, count, size, width, length, S)
    i = tl.arange(0, 2 * S.pair_block)[None, :]
    at, mask = (token * S.heads + h) * S.dim + i, (h < S.heads) & (i < S.dim)
    tl.store(mixed + at, hadamard(tl.load(q + at, mask, other=0), RUN), mask)
    kept = (h < S.kv_heads) & placed
    at, mask = (token * S.kv_heads + h) * S.dim + i, kept & (i < S.dim)
    store_rows(keys + cached, hadamard(tl.load(k + at, mask, other=0), RUN), kept, S.dim)
    store_rows(values + cached, tl.load(v + at, mask, other=0), kept, S.dim)


@triton.jit(do_not_specialize=["count", "size", "width", "length"])
def _attend(
    q: tl.tensor,
    out: Partial,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    SHARING: tl.constexpr = S.heads // S.kv_heads
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    rows = length * SHARING
    tiles = tl.cdiv(rows, S.rows)
    b, kv_head = program // tiles // S.kv_heads, program // tiles % S.kv_heads
    lanes = program % tiles * S.rows + tl.arange(0, S.rows)
    row = tl.minimum(lanes, rows - 1)
    heads = (b * length + row // SHARING) * S.heads + kv_head * SHARING + row % SHARING
    column = tl.program_id(2) * S.step + tl.arange(0, S.step)

    start, fits = _start(starts, b, size.to(tl.int64) * width, length, S)
    if not S.paged:
        slot = tl.load(table + b).to(tl.int64)
        fits = fits & (slot >= 0) & (slot < count)
    position = start + row // SHARING
    oldest = position - S.window + 1 if S.window > 0 else position * 0
    stop = tl.where(fits, tl.max(position) + 1, 0)
    first, blocks = own_split(tl.maximum(tl.min(oldest), 0), stop, split, splits, S.key_block)

    mixed = tl.zeros((S.rows, S.step), tl.float32)
    peak, total = tl.full((S.rows,), -INFINITY, tl.float32), tl.zeros((S.rows,), tl.float32)
    for block in range(blocks):
        j = first + block * S.key_block + tl.arange(0, S.key_block)
        usable, scores = j < stop, tl.zeros((S.rows, S.key_block), tl.float32)
        if S.paged:
            page, place = _block(table + b * width, j, size, width)
            at = ((page * S.kv_heads + kv_head) * size + place) * S.pitch
            usable = usable & (page >= 0) & (page < count)
        else:
            at = ((slot * S.kv_heads + kv_head) * size + j) * S.pitch
        scores = add_scores(scores, q + heads * S.dim, keys + at, usable, S.dim, S.step)
        scales = load_scales(values + at, usable, S.dim) if S.pitch > S.dim else None
        if S.pitch > S.dim:
            scores *= load_scales(keys + at, usable, S.dim)[None, :]
        if S.paged:
            scores = nan_where(~usable[None, :], scores)
        seen = (j[None, :] <= position[:, None]) & (j[None, :] >= oldest[:, None])
        scores = tl.where(seen, scores * scale, -INFINITY)
        mask = usable[:, None] & (column < S.dim)[None, :]
        v = tl.load(values + at[:, None] + column[None, :], mask, other=0)
        mixed, peak, total = absorb(mixed, peak, total, scores, v, q.dtype.element_ty, scales)
    store_partial(
        out, heads * splits + split, lanes < rows, column, (mixed, peak, total), ~fits, S.dim
    )
