"""The online softmax under dense and sparse attention.

A decode step has too few queries to fill a card, so their keys are split among programs. Each
leaves a partial result, and a last kernel merges those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._launch import (
    ENOUGH_PROGRAMS,
    await_inputs,
    block_for,
    dense,
    launch,
    scratch,
)
from qmoe.kernels.triton._numbers import INFINITY, dot, nan_where

_MOST_SPLITS = 16
_LEAST_KEYS = 128  # in a split


class Partial(NamedTuple):
    """fp32 ``[rows, splits, ...]``: weighted values, the highest score, and the weights' sum."""

    mixed: Tensor
    peak: Tensor
    total: Tensor


def empty_partial(out: Tensor, programs: int, keys: int) -> Partial:
    """For `out`, ``[..., Dv]``, if unsplit it would take these programs, on at most these keys."""
    wanted = min(ENOUGH_PROGRAMS // max(programs, 1), ceil_div(keys, _LEAST_KEYS))
    shape = out.numel() // out.shape[-1], block_for(wanted, 1, _MOST_SPLITS)
    shapes = (*shape, out.shape[-1]), shape, shape
    return Partial(*(scratch(out, size, torch.float32) for size in shapes))


def merge(
    out: Tensor, partial: Partial, sinks: Tensor | None, stats: tuple[Tensor, ...] | None = None
) -> None:
    """`out` is ``[..., heads, Dv]``. `stats` get the softmax's highest score and its sum."""
    rows, splits, width = partial.mixed.shape
    block = block_for(width, 16, 256)
    each = max(1, 2048 // (block * splits))
    grid, sizes = (ceil_div(rows, each), ceil_div(width, block)), (out.shape[-2], width, splits)
    launch(
        _merge,
        grid,
        out,
        *(stats or (None, None)),
        partial,
        dense(sinks),
        rows,
        *sizes,
        each,
        block,
    )


@triton.jit
def own_split(
    first: tl.tensor, stop: tl.tensor, split: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first key of this split, and how many blocks of keys it has."""
    blocks = tl.cdiv(tl.maximum(stop - first, 0), BLOCK)
    each = tl.cdiv(blocks, splits)
    return first + split * each * BLOCK, tl.minimum(each, blocks - split * each).to(tl.int32)


@triton.jit
def add_scores(
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    usable: tl.tensor,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`queries` and `keys` point at their first channels."""
    for start in range(0, DIM, STEP):
        d = start + tl.arange(0, STEP)
        q = tl.load(queries[:, None] + d[None, :], (d < DIM)[None, :], other=0)
        k = tl.load(keys[None, :] + d[:, None], usable[None, :] & (d < DIM)[:, None], other=0)
        scores = dot(q, _as_operand(k), scores)
    return scores


@triton.jit
def _as_operand(x: tl.tensor) -> tl.tensor:
    """bf16 holds any int8 code exactly."""
    if x.dtype == tl.int8:
        x = x.to(tl.float32).to(tl.bfloat16)
    return x


@triton.jit
def _floor(peak: tl.tensor) -> tl.tensor:
    """Before any key has been seen there is nothing to subtract."""
    return tl.where(peak == -INFINITY, 0.0, peak)


@triton.jit
def absorb(
    mixed: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    QUERY: tl.constexpr,
    value_scales: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One more block of keys. If queries and values are bf16, so are the weights."""
    highest = tl.maximum(peak, tl.max(scores, 1))
    weights, kept = tl.exp(scores - _floor(highest)[:, None]), tl.exp(peak - _floor(highest))
    total = total * kept + tl.sum(weights, 1)
    if value_scales is not None:
        weights, values = weights * value_scales[None, :], _as_operand(values)
    if tl.bfloat16 == QUERY and values.dtype == tl.bfloat16:
        weights = weights.to(tl.bfloat16)
    return dot(weights, values, mixed * kept[:, None]), highest, total


@triton.jit
def store_partial(
    out: Partial,
    at: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    state: tl.tensor,
    bad: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Store what `absorb` has gathered, at ``row * splits + split``."""
    mixed, peak, total = state
    mask = real[:, None] & (column < WIDTH)[None, :]
    tl.store(out.mixed + at[:, None] * WIDTH + column[None, :], mixed, mask)
    leads = real & (tl.min(column) == 0)
    tl.store(out.peak + at, peak, leads)
    tl.store(out.total + at, nan_where(bad, total), leads)


@triton.jit(do_not_specialize=["count"])
def _merge(
    out: tl.tensor,
    out_peak: tl.tensor,
    out_total: tl.tensor,
    parts: Partial,
    sinks: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.minimum(row, count - 1)[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    peaks, totals = tl.load(parts.peak + at), tl.load(parts.total + at)
    peak = tl.max(peaks, 1)
    empty = tl.sum(totals, 1) == 0
    if sinks is not None:
        sink = tl.where(empty, -INFINITY, tl.load(sinks + row % HEADS).to(tl.float32))
        peak = tl.maximum(peak, sink)
    shares = tl.exp(peaks - _floor(peak)[:, None])
    total = tl.sum(totals * shares, 1)
    if sinks is not None:
        total += tl.exp(sink - _floor(peak))

    columns = column[None, None, :]
    mixed = tl.load(parts.mixed + at[:, :, None] * WIDTH + columns, columns < WIDTH, other=0)
    result = tl.sum(mixed * shares[:, :, None], 1) / tl.where(empty, 1.0, total)[:, None]
    mask = (row < count)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + row[:, None] * WIDTH + column[None, :], result, mask)
    if out_peak is not None:
        leads = (row < count) & (tl.program_id(1) == 0)
        tl.store(out_peak + row, nan_where(total != total, peak), leads)
        tl.store(out_total + row, total, leads)
