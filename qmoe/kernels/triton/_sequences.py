"""Finding a query's keys, whether sequences are padded, packed or paged."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe.kernels._arguments import SequenceLayout
from qmoe.kernels.triton._launch import dense


class Sequences(NamedTuple):
    """A stride is None where the rows are packed. That of paged keys is the size of a block."""

    query_lengths: Tensor | None
    key_lengths: Tensor | None
    table: Tensor | None
    batch: int
    queries: int
    query_stride: int | None
    key_stride: Any
    keys: int
    room: int  # the most keys that a sequence can have
    causal: int


def describe_sequences(query: Tensor, key: Tensor, layout: SequenceLayout) -> Sequences:
    query_lengths, key_lengths, table, causal = layout
    batch = len(query if query_lengths is None else query_lengths)
    stride = key.shape[1] if key.ndim == 3 else None
    room = len(key) if stride is None else stride * (1 if table is None else table.shape[1])
    queries = math.prod(query.shape[:-2]), query.shape[1] if query.ndim == 4 else None
    tensors = dense(query_lengths), dense(key_lengths), dense(table)
    return Sequences(
        *tensors, batch, *queries, stride, math.prod(key.shape[:-1]), room, int(causal)
    )


@triton.jit
def _packed(ends: tl.tensor, batch: tl.tensor, rows: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The sequence that has this row, `batch` if none has, or -1 if the ends make no sense."""
    b, faults = row * 0, row * 0
    for start in range(0, batch, 128):
        i = start + tl.arange(0, 128)
        end = tl.load(ends + i, i < batch, other=0)
        before = tl.load(ends + i - 1, (i > 0) & (i < batch), other=0)
        b += tl.sum(((i < batch) & (end <= row)).to(tl.int64))
        faults += tl.sum(((end < before) | (end > rows)).to(tl.int64))
    return tl.where(faults > 0, -1, b)


@triton.jit
def locate(s: Sequences, row: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a query: where its keys start, how many it sees, and whether a length is bad.

    Paged keys start at their row of the table. Padding sees no key, nor does a bad sequence.
    """
    if s.query_stride is None:
        b = _packed(s.query_lengths, s.batch, s.queries, row)
        bad, real = b < 0, (b >= 0) & (b < s.batch)
        later = tl.load(s.query_lengths + b, real, other=0) - 1 - row
    else:
        b = row // s.query_stride
        length = s.query_stride if s.query_lengths is None else tl.load(s.query_lengths + b)
        later = length - 1 - row % s.query_stride
        bad, real = (b < 0) | (length < 0) | (length > s.query_stride), later >= 0

    count = b * 0 + (s.room if s.key_lengths is None else tl.load(s.key_lengths + b, real, other=0))
    bad |= (count < 0) | (count > s.room)
    if s.key_stride is None:
        first = tl.load(s.key_lengths + b - 1, real & (b > 0), other=0).to(tl.int64)
        bad |= (first < 0) | (first > count)
        count -= first
    elif s.table is None:
        first = b * s.key_stride
    else:
        first = b * (s.room // s.key_stride)
    return first, tl.where(real & ~bad, tl.maximum(count - later * s.causal, 0), 0), bad


@triton.jit
def key_rows(
    s: Sequences, first: tl.tensor, j: tl.tensor, seen: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of keys `j`, and which of those `seen` have one: a block table may be bad."""
    if s.table is None:
        rows = first + j
    else:
        block = tl.load(s.table + first + j // s.key_stride, seen, other=0).to(tl.int64)
        rows = block * s.key_stride + j % s.key_stride
        seen &= (block >= 0) & (block < s.keys // s.key_stride)
    return rows, seen
