"""Handing out the blocks of a paged cache, and writing tokens into them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_rank
from qmoe._runtime.devices import capturing
from qmoe.functional._op import define_op
from qmoe.functional._schema import Written
from qmoe.functional._sequences import check_blocks, check_table
from qmoe.kernels import ops

UNASSIGNED = -1


class CacheFullError(RuntimeError):
    """A paged cache has too few free blocks. Nothing was written; free some and call again."""


def write_paged(
    caches: Sequence[Tensor],
    values: Sequence[Tensor],
    block_table: Tensor,
    starts: Tensor,
    lengths: Tensor | None = None,
) -> None:
    """Write ``values[i][b, s]`` to position ``starts[b] + s`` of sequence `b` in ``caches[i]``.

    If anything is wrong, nothing is written; but a GPU, which cannot raise, drops just the tokens
    that have no place. It has no gradient.

    Args:
        caches: each ``[blocks, block_size, ...]``.
        values: each ``[B, S, ...]``. Floats are converted; codes must have their cache's dtype.
        block_table: ``[B, n]``, as for `lightning_indexer`.
        starts: ``[B]``.
        lengths: ``[B]``, how many of the `S` tokens are real; all by default.
    """
    detached = [value.detach() for value in values]
    _write_op(_WriteArguments(list(caches), detached, block_table, starts, lengths))


def reserve_blocks(
    table: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, length: int, size: int
) -> None:
    """Give these rows of the table, which is as wide as there are blocks, room for more tokens.

    A CUDA graph cannot raise. There the rows get what blocks there are.
    """
    _reserve_op(_ReserveArguments(table, rows, starts, lengths, length, size))


class _WriteArguments(NamedTuple):
    caches: list[Written]
    values: list[Tensor]
    block_table: Tensor
    starts: Tensor
    lengths: Tensor | None


def _write_outputs(a: _WriteArguments) -> None:
    caches, values, table, starts, lengths = a
    if not caches or len(caches) != len(values):
        raise ValueError(
            f"values: expected one for each of {len(caches)} caches, got {len(values)}"
        )
    if caches[0].ndim < 2 or values[0].ndim < 2 or not caches[0].shape[1]:
        raise ValueError(
            "caches: expected shapes [blocks, block_size, ...], and values [B, S, ...]"
        )
    pages, tokens, device = caches[0].shape[:2], values[0].shape[:2], values[0].device
    for cache, value in zip(caches, values, strict=True):
        check("caches", cache, (*pages, *cache.shape[2:]), (cache.dtype,), device)
        dtypes = FLOATS if cache.dtype in FLOATS else (cache.dtype,)
        check("values", value, (*tokens, *cache.shape[2:]), dtypes, device)
    check_table(table, tokens[0], device)
    check("starts", starts, tokens[:1], INDICES, device)
    check("lengths", lengths, tokens[:1], INDICES, device)


def _checked_lengths(lengths: Tensor, length: int) -> Tensor:
    if ((lengths < 0) | (lengths > length)).any():
        raise ValueError(f"lengths: expected values from 0 to {length}, got {lengths.tolist()}")
    return lengths


def _write(a: _WriteArguments) -> None:
    caches, values, table, starts, lengths = a
    (count, size), length = caches[0].shape[:2], values[0].shape[1]
    lengths = (
        torch.full_like(starts, length) if lengths is None else _checked_lengths(lengths, length)
    )
    if ((starts < 0) | (starts > table.shape[1] * size - lengths)).any():
        raise ValueError(
            f"starts: expected room for {lengths.tolist()} more tokens in the "
            f"{table.shape[1] * size} that block_table spans, got {starts.tolist()}"
        )
    b, s = (torch.arange(length, device=table.device) < lengths[:, None]).nonzero().unbind(1)
    positions = starts[b] + s
    blocks, slots = table[b, positions // size].long(), positions % size
    check_blocks(blocks, count)
    if len((blocks * size + slots).unique()) != len(slots):
        raise ValueError(
            "block_table: expected a place of its own for each token, but a block repeats"
        )
    for cache, value in zip(caches, values, strict=True):
        cache[blocks, slots] = value[b, s].to(cache.dtype)


class _ReserveArguments(NamedTuple):
    table: Written
    rows: Tensor
    starts: Tensor
    lengths: Tensor
    length: int
    size: int


def _reserve_outputs(a: _ReserveArguments) -> None:
    check("lengths", a.lengths, (check_rank("rows", a.rows, "B")[0],), INDICES, a.table.device)


def _reserve(a: _ReserveArguments) -> None:
    table, rows, starts, lengths, length, size = a
    count, own, checked = table.shape[1], table[rows], not capturing()
    ends = starts + (_checked_lengths(lengths, length) if checked else lengths)
    missing = ((ends + size - 1) // size - (own != UNASSIGNED).sum(1)).clamp(min=0).sum()
    if checked and not missing:
        return
    taken = table.new_zeros(count + 1).scatter_(0, table.flatten().long() + 1, 1)[1:]
    free = count - taken.sum()
    if checked and missing > free:
        raise CacheFullError(
            f"cache: {int(lengths.sum())} more tokens need {int(missing)} more blocks of {size}, "
            f"but only {int(free)} of its {count} are free; free a sequence, or make the cache "
            "larger"
        )
    wanted = (own == UNASSIGNED) & (torch.arange(count, device=table.device) * size < ends[:, None])
    nth = wanted.flatten().cumsum(0).view(own.shape) - 1
    blocks = taken.argsort(stable=True)[nth.clamp(0, count - 1)].to(table.dtype)
    table.index_copy_(0, rows, blocks.where(wanted & (nth < free), own))


_write_op = define_op(
    "write_paged",
    _WriteArguments,
    outputs=_write_outputs,
    definition=_write,
    kernel=lambda _, a: ops.write_paged(*a),
    only_on="gpu",
    differentiable=False,
)
_reserve_op = define_op(
    "reserve_blocks",
    _ReserveArguments,
    outputs=_reserve_outputs,
    definition=_reserve,
    differentiable=False,
)
