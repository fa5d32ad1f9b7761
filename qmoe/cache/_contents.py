"""A cache as plain data, for copying, repeating and pickling. It costs what the cache holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from qmoe.cache._pool import Pool, Share
from qmoe.cache._slots import Slots
from qmoe.cache._state import State
from qmoe.cache._stores import Form
from qmoe.functional import UNASSIGNED, CacheFullError

FORMAT_VERSION = 3  # which adds int8 keys and values
SETTINGS = "dtype", "rolling", "capacity", "blocks"

Contents = dict[str, Any]


def dump(pool: Pool) -> Contents:
    sequences, blocks = pool.sequences, pool.blocks
    return {
        "format": FORMAT_VERSION,
        "dtype": pool.dtype,
        "rolling": pool.rolling,
        "capacity": pool.capacity,
        "blocks": None if blocks is None else (blocks.count, blocks.size),
        "size": sequences.size,
        "size_given": pool.size_given,
        "selected": sequences.rows if sequences.selected else None,
        "table": None if blocks is None else blocks.dump(),
        "layers": {name: _dump_layer(share) for name, share in pool.used().items()},
    }


def _dump_layer(share: Share) -> Contents:
    store = share.store
    return {
        "lengths": share.count.lengths,
        "store": store and {"kind": store.form.kind, "window": store.window, **store.dump()},
        "states": {
            name: (state.values.clone(), sorted(state.filled))
            for name, state in share.states.items()
        },
        "slots": {
            name: slots.current(range(len(slots.values))) for name, slots in share.slots.items()
        },
    }


def load(pool: Pool, contents: Contents, sources: Sequence[int] | None) -> None:
    """Fill a new pool. With `sources`, row `i` gets what row ``sources[i]`` had."""
    sequences, pool.size_given = pool.sequences, contents["size_given"]
    if contents["size"] is None:
        return
    rows = list(range(contents["size"]) if sources is None else sources)
    sequences.resize(len(rows))
    kept = None
    if pool.blocks is not None and (table := contents["table"]) is not None:
        kept = table[rows][table[rows] != UNASSIGNED].unique().long()
        if len(kept) > pool.blocks.count:
            raise CacheFullError(f"num_blocks: expected at least {len(kept)} for these sequences")
        pool.blocks.load(table[rows], kept)
    for name, layer in contents["layers"].items():
        _load_layer(pool, pool.shares.setdefault(name, Share()), layer, rows, kept)
    pool.release_blocks(range(len(rows)))  # so that no two copies write to one block
    if contents["selected"] is not None:
        sequences.selected, sequences.rows = True, list(contents["selected"])


def _load_layer(
    pool: Pool, share: Share, layer: Contents, rows: list[int], blocks: torch.Tensor | None
) -> None:
    share.count.lengths = [layer["lengths"][row] for row in rows]
    if stored := layer["store"]:
        share.store = pool.new_store(_form(stored), share.count, stored["window"])
        share.store.load(stored, rows, blocks)
        pool.sequences.admit(share.count, len(rows), share.store.form.device)
    for name, (values, filled) in layer["states"].items():
        share.states[name] = state = State(values, pool.sequences)
        state.values.copy_(values[rows])
        had = set(filled)
        state.filled = {row for row, source in enumerate(rows) if source in had}
        pool.sequences.admit(share.count, len(rows), values.device)
    for name, values in layer.get("slots", {}).items():
        slots = Slots(values.shape[1:], values.dtype, values.device, pool.sequences, share.count)
        slots.values.copy_(values[rows].unsqueeze(1))
        share.slots[name] = slots
        pool.sequences.admit(share.count, len(rows), values.device)


def _form(stored: Contents) -> Form:
    """Dumped tokens are ``[tokens, ...]``, or ``[blocks, block_size, ...]`` from a paged store."""
    tokens, skipped = stored["tokens"], 1 if "held" in stored else 2
    shapes = tuple(tuple(t.shape[skipped:]) for t in tokens)
    return Form(stored["kind"], shapes, tuple(t.dtype for t in tokens), tokens[0].device)
