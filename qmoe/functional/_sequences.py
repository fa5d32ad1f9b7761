"""Which queries and keys belong to each sequence: padded, packed or paged."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import INDICES, check, check_rank
from qmoe.kernels import SequenceLayout

_CHUNK = 32  # queries that a definition takes at once, which bounds its memory


def check_layout(query: Tensor, key: Tensor, layout: SequenceLayout) -> None:
    """Check shapes: queries ``[B, S, H, D]`` or ``[T, H, D]``, and keys that go with them."""
    query_lengths, key_lengths, table, _ = layout
    if query.ndim not in (3, 4) or 0 in query.shape[-2:]:
        raise ValueError(
            f"query: expected shape [B, S, H, D] or [T, H, D] with H, D > 0, "
            f"got {list(query.shape)}"
        )
    packed = query.ndim == 3
    if not packed:
        batch = query.shape[0]
    elif query_lengths is None:
        raise ValueError("query_lengths: expected where each sequence ends, for packed queries")
    else:
        batch = check_rank("query_lengths", query_lengths, "B")[0]
    if key_lengths is None and (packed or table is not None):
        raise ValueError("key_lengths: expected a tensor, for packed or paged keys")
    check("query_lengths", query_lengths, (batch,), INDICES, query.device)
    check("key_lengths", key_lengths, (batch,), INDICES, query.device)

    if table is not None:
        check_table(table, batch, query.device)
        rows = check_rank("key", key, "blocks", "block_size", "D")[:2]
        if rows[1] == 0:
            raise ValueError(f"key: expected blocks of at least one key, got {list(key.shape)}")
    elif packed:
        rows = check_rank("key", key, "T", "D")[:1]
    else:
        rows = torch.Size((batch, check_rank("key", key, "B", "S", "D")[1]))
    check("key", key, (*rows, query.shape[-1]), (key.dtype,), query.device)


def check_table(table: Tensor, batch: int, device: torch.device) -> None:
    width = check_rank("block_table", table, "B", "blocks")[1]
    check("block_table", table, (batch, width), INDICES, device)


def check_blocks(used: Tensor, count: int) -> None:
    if len(outside := used[(used < 0) | (used >= count)]):
        raise ValueError(
            f"block_table: expected blocks from 0 to {count - 1} in the entries that are in use, "
            f"got {int(outside[0])}"
        )


class QueryChunk(NamedTuple):
    """Some queries of one sequence. Rows are those of the tensors with the batch flattened."""

    rows: slice
    key_rows: Tensor
    visible: Tensor  # how many of those keys each query sees


def query_chunks(query: Tensor, key: Tensor, layout: SequenceLayout) -> Iterator[QueryChunk]:
    """All queries but the padding, with the values of the lengths and the table checked."""
    query_lengths, key_lengths, table, causal = layout
    batch = len(query if query_lengths is None else query_lengths)
    size = key.shape[1]
    query_room = query.shape[1] if query.ndim == 4 else None
    key_room = None if key.ndim == 2 else size if table is None else size * table.shape[1]
    query_runs = _runs("query_lengths", query_lengths, batch, query_room, len(query))
    key_runs = _runs("key_lengths", key_lengths, batch, key_room, len(key))

    for b, (queries, keys) in enumerate(zip(query_runs, key_runs, strict=True)):
        j = torch.arange(len(keys), device=query.device)
        if table is None:
            key_rows = keys.start + j
        else:
            check_blocks(blocks := table[b, j // size].long(), len(key))
            key_rows = blocks * size + j % size
        for first in queries[::_CHUNK]:
            rows = slice(first, min(first + _CHUNK, queries.stop))
            later = queries.stop - 1 - torch.arange(rows.start, rows.stop, device=query.device)
            yield QueryChunk(rows, key_rows, (len(keys) - later * causal).clamp(min=0))


def _runs(
    name: str, lengths: Tensor | None, batch: int, room: int | None, rows: int
) -> list[range]:
    """Each sequence has `room` rows to itself, or without that all are packed into `rows`."""
    given = [room or 0] * batch if lengths is None else [int(length) for length in lengths]
    if room is None:
        if given != sorted(given) or not all(0 <= end <= rows for end in given):
            raise ValueError(
                f"{name}: expected ends that never decrease, from 0 to {rows}, got {given}"
            )
        return [range(start, end) for start, end in zip([0, *given], given, strict=False)]
    if not all(0 <= length <= room for length in given):
        raise ValueError(f"{name}: expected lengths from 0 to {room}, all that fit, got {given}")
    return [range(b * room, b * room + length) for b, length in enumerate(given)]
