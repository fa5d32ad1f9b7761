"""The pool of a paged cache: which blocks each sequence holds. All layers use the same ones."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from qmoe._runtime.devices import index_tensor
from qmoe._runtime.memory import outside_inference_mode
from qmoe._runtime.sizes import ceil_div
from qmoe.cache._sequences import Count, Sequences, check_not_capturing
from qmoe.functional import UNASSIGNED, CacheFullError, reserve_blocks


def _renumbered(table: Tensor, blocks: Tensor) -> Tensor:
    numbers = torch.searchsorted(blocks, table.long().contiguous(), out_int32=True)
    return numbers.where(table != UNASSIGNED, UNASSIGNED)


class Blocks:
    """`count` blocks of `size` tokens.

    Attributes:
        table: ``[sequences, count]``, each sequence's blocks and then UNASSIGNED.
        shared: a block may be held by several sequences, if none of them will write to it.
        selection: the part of the table that the last call used, which stays in place.
    """

    def __init__(self, count: int, size: int, sequences: Sequences) -> None:
        self.count, self.size, self._sequences = count, size, sequences
        self.reset()

    def reset(self) -> None:
        self.table: Tensor | None = None
        self.selection: Tensor | None = None
        self.shared = False
        self._held: list[int] = []
        self._reserved: tuple[object, object] = None, None
        self._selected: list[int] | None = None

    @property
    def free(self) -> int:
        return self.count - len(self.in_use())

    def in_use(self) -> Tensor:
        if self.table is None:
            return torch.empty(0, dtype=torch.int64)
        return self.table[self.table != UNASSIGNED].unique().long()

    def dump(self) -> Tensor | None:
        """The columns in use, with the blocks numbered as they come in `in_use`."""
        if self.table is None:
            return None
        return _renumbered(self.table[:, : max(self.held())], self.in_use())

    def load(self, table: Tensor, kept: Tensor) -> None:
        """Start from rows of a dumped table, which hold the blocks `kept`."""
        table = _renumbered(table[:, : self.count], kept)
        self._create(table.device)[:, : table.shape[1]] = table
        self._changed()
        self.shared = sum(self._held) > len(kept)

    def held(self) -> list[int]:
        """How many blocks each sequence has."""
        if self._sequences.behind:
            self._changed()
        return self._held

    def _create(self, device: torch.device) -> Tensor:
        check_not_capturing()
        shape = self._sequences.size or 0, self.count
        with outside_inference_mode():
            self.table = torch.full(shape, UNASSIGNED, dtype=torch.int32, device=device)
        self._held = [0] * shape[0]
        return self.table

    def _changed(self) -> None:
        self._held = [] if self.table is None else (self.table != UNASSIGNED).sum(1).tolist()
        self._reserved, self._selected = (None, None), None

    def reserve(
        self, count: Count, added: int | list[int] | Tensor, length: int, device: torch.device
    ) -> Tensor:
        """Blocks for a call's `added` real tokens of `length`. Returns its rows of the table."""
        sequences = self._sequences
        table = self._create(device) if self.table is None else self.table

        def hand_out() -> Tensor:
            rows = sequences.index(device)
            if isinstance(added, int):
                each = torch.full_like(rows, added)
            else:
                each = added.long() if isinstance(added, Tensor) else index_tensor(added, device)
            reserve_blocks(table, rows, sequences.starts(count, device), each, length, self.size)
            return rows

        if not sequences.on_host():
            return table[hand_out()]
        assert not isinstance(added, Tensor)
        places, held = sequences.places(count), self.held()
        if self._reserved[0] is not places or self._reserved[1] != added:
            each = [added] * len(places.rows) if isinstance(added, int) else added
            ends = zip(places.rows, places.starts, each, strict=True)
            if any(start + more > held[row] * self.size for row, start, more in ends):
                sequences.note("it takes more than one token")
                hand_out()
                self._changed()
            self._reserved = places, added
        return self._select(table, places.rows)

    def _select(self, table: Tensor, rows: list[int]) -> Tensor:
        if self.selection is not None and (self._selected is rows or self._selected == rows):
            return self.selection
        # A power of two, so that it seldom moves, and kernels follow the context, not the pool.
        most = max((self._held[row] for row in rows), default=1)
        part = table[:, : 1 << max(most - 1, 0).bit_length()][self._sequences.index(table.device)]
        if self.selection is None or self.selection.shape != part.shape:
            with outside_inference_mode():
                self.selection = torch.empty(part.shape, dtype=part.dtype, device=part.device)
            self._sequences.moved()
        self._selected = rows
        return self.selection.copy_(part)

    @torch.inference_mode()  # which may write to tensors made in either mode
    def cut(self, kept: dict[int, tuple[int, int]], stores: list[Tensor]) -> None:
        """Give back what some rows no longer need, or raise and change nothing.

        Args:
            kept: by row, the fewest and the most tokens that a layer keeps.
            stores: all layers' tensors. A row gets a copy of each shared block it may write to.
        """
        if self.table is None:
            return
        held, table = self.held(), self.table.clone() if self.shared else self.table
        ends = {row: ceil_div(most, self.size) for row, (_, most) in kept.items()}
        if not (self.shared or any(end < held[row] for row, end in ends.items())):
            return
        for row, end in ends.items():
            table[row, end : held[row]] = UNASSIGNED
        if self.shared:
            writable = [
                (r, i) for r, end in ends.items() for i in range(kept[r][0] // self.size, end)
            ]
            self._unshare(table, writable, stores)
            self.table.copy_(table)
        self._changed()

    def _unshare(self, table: Tensor, places: list[tuple[int, int]], stores: list[Tensor]) -> None:
        holders = Counter(table[table != UNASSIGNED].tolist())
        copies = []
        for place in places:
            if holders[block := int(table[place])] > 1:
                holders[block] -= 1
                copies.append((place, block))
        free = [block for block in range(self.count) if block not in holders] if copies else []
        if len(copies) > len(free):
            raise CacheFullError(
                f"cache: sequences that end inside a shared block need {len(copies)} blocks of "
                f"their own, but only {len(free)} of its {self.count} are free"
            )
        for (place, block), own in zip(copies, free, strict=False):
            table[place] = own
            for store in stores:
                store[own] = store[block]
