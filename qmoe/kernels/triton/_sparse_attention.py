"""Attention over the keys that were chosen for each query. Its heads are the rows of a tile."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels._arguments import SequenceLayout
from qmoe.kernels.triton._launch import Constants, await_inputs, block_for, dense, launch
from qmoe.kernels.triton._numbers import INFINITY
from qmoe.kernels.triton._sequences import Sequences, describe_sequences, key_rows, locate
from qmoe.kernels.triton._softmax import (
    Partial,
    absorb,
    add_scores,
    empty_partial,
    merge,
    own_split,
    store_partial,
)


@dataclass(frozen=True)
class Shape(Constants):
    heads: int
    dim: int
    rope: int
    width: int
    columns: int  # of the values, in one program
    head_block: int = 16
    key_block: int = 32
    step: int = 64


def sparse_attention(
    out: tuple[Tensor, Tensor, Tensor],
    query: Tensor,
    query_rope: Tensor | None,
    key: Tensor,
    key_rope: Tensor | None,
    value: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    layout: SequenceLayout,
    scale: float,
    keys_per_entry: int,
) -> None:
    sequences, width = describe_sequences(query, key, layout), value.shape[-1]
    rope = 0 if key_rope is None else key_rope.shape[-1]
    columns = block_for(width, 16, 1024 // value.element_size())
    shape = Shape(query.shape[-2], query.shape[-1], rope, width, columns)
    size, entries = min(keys_per_entry, max(sequences.room, 1)), indices.shape[-1]
    programs = sequences.queries * ceil_div(shape.heads, shape.head_block)
    partial = empty_partial(out[0], programs, entries * size)
    grid = programs, partial.peak.shape[1], ceil_div(width, columns)
    tensors = map(dense, (query_rope, key, key_rope, value, indices))
    arguments = *tensors, partial, sequences, scale, entries, size, shape
    launch(_attend, grid, query.contiguous(), *arguments, num_warps=8, num_stages=2)
    merge(out[0], partial, sinks, out[1:])


@triton.jit
def _in_use(indices: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """How many entries there are before the last run of -1."""
    last = tl.zeros((256,), tl.int32)
    for start in range(0, entries, 256):
        i = start + tl.arange(0, 256)
        last = tl.where(tl.load(indices + i, i < entries, other=-1) >= 0, i + 1, last)
    return tl.max(last)


@triton.jit
def _attend(
    query: tl.tensor,
    query_rope: tl.tensor,
    key: tl.tensor,
    key_rope: tl.tensor,
    value: tl.tensor,
    indices: tl.tensor,
    out: Partial,
    s: Sequences,
    scale: tl.tensor,
    entries: tl.tensor,
    size: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    TILES: tl.constexpr = (S.heads + S.head_block - 1) // S.head_block
    program, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, h = program // TILES, program % TILES * S.head_block + tl.arange(0, S.head_block)
    heads = row * S.heads + tl.minimum(h, S.heads - 1)
    column = tl.program_id(2) * S.columns + tl.arange(0, S.columns)
    first, visible, bad = locate(s, row)
    indices += row * entries
    run = tl.minimum(visible, size)  # the keys that an entry stands for
    slots = _in_use(indices, entries) * run
    start, blocks = own_split(0, slots, split, splits, S.key_block)

    mixed = tl.zeros((S.head_block, S.columns), tl.float32)
    peak, total = tl.full((S.head_block,), -INFINITY, tl.float32), tl.zeros(h.shape, tl.float32)
    lost = tl.zeros((S.key_block,), tl.int32)
    for block in range(blocks):
        slot = start + block * S.key_block + tl.arange(0, S.key_block)
        index = tl.load(indices + slot // run, slot < slots, other=-1).to(tl.int64)
        j = index * size + slot % run
        seen = (index >= 0) & (index < visible) & (j < visible)
        rows, usable = key_rows(s, first, j, seen)
        lost |= (seen != usable).to(tl.int32)

        scores = tl.zeros((S.head_block, S.key_block), tl.float32)
        scores = add_scores(
            scores, query + heads * S.dim, key + rows * S.dim, usable, S.dim, S.step
        )
        if S.rope > 0:
            rotated = query_rope + heads * S.rope
            scores = add_scores(scores, rotated, key_rope + rows * S.rope, usable, S.rope, S.step)
        scores = tl.where(usable[None, :], scores * scale, -INFINITY)
        mask = usable[:, None] & (column < S.width)[None, :]
        values = tl.load(value + rows[:, None] * S.width + column[None, :], mask, other=0)
        mixed, peak, total = absorb(mixed, peak, total, scores, values, query.dtype.element_ty)
    bad |= tl.max(lost) > 0
    store_partial(
        out, heads * splits + split, h < S.heads, column, (mixed, peak, total), bad, S.width
    )
