"""A cache of fixed size, whose blocks go to whichever sequences need them.

Its state is all in tensors, so that a compiled model does not depend on the lengths.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check_positive
from qmoe._runtime.memory import allocate, outside_inference_mode
from qmoe.functional import UNASSIGNED, reserve_blocks
from qmoe.layers._batch import Cache, check_not_capturing


def _per_row(counts: Tensor | int, rows: Tensor) -> Tensor:
    return counts.long() if isinstance(counts, Tensor) else torch.full_like(rows, counts)


class PagedLayerCache:
    """One attention layer's share of a `PagedKVCache`. Get it as ``cache[i]``."""

    def __init__(self, whole: PagedKVCache) -> None:
        self._whole = whole
        self._tensors: list[Tensor] = []  # each [num_blocks, block_size, ...]
        self._lengths: Tensor | None = None

    def _rows_and_starts(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        whole = self._whole
        if whole._batch.size != count:
            whole._forget_unused_size()
        whole._batch.admit(count)
        if self._lengths is None:
            check_not_capturing()
            size = whole._batch.size or 0
            with outside_inference_mode():
                self._lengths = torch.zeros(size, dtype=torch.int64, device=device)
                if whole._table is None:
                    shape = size, whole.num_blocks
                    whole._table = torch.full(shape, UNASSIGNED, dtype=torch.int32, device=device)
        index = whole._batch.index(device)
        return index, self._lengths[index]

    def _write(
        self,
        rows: Tensor,
        starts: Tensor,
        counts: Tensor | int,
        floats: Sequence[Tensor],
        exact: Sequence[Tensor],
    ) -> tuple[list[Tensor], Tensor]:
        """Store tokens ``[B, S, ...]``; return the stores and the rows of the block table.

        They count only after `_commit`. `floats` take the cache's dtype; `exact` keep theirs.
        """
        whole, values = self._whole, [*floats, *exact]
        counts = _per_row(counts, rows)
        assert whole._table is not None
        if not self._tensors:
            dtypes = [whole._batch.dtype or t.dtype for t in floats] + [t.dtype for t in exact]
            with outside_inference_mode():
                self._tensors = [
                    allocate((whole.num_blocks, whole.block_size, *t.shape[2:]), dtype, t.device)
                    for t, dtype in zip(values, dtypes, strict=True)
                ]
        for store, value in zip(self._tensors, values, strict=True):
            converts = store.dtype in FLOATS and value.dtype in FLOATS
            if store.shape[2:] != value.shape[2:] or not (converts or store.dtype == value.dtype):
                raise ValueError(
                    "cache: was filled by a layer of other sizes or another index_format"
                )
        reserve_blocks(whole._table, rows, starts, counts, values[0].shape[1], whole.block_size)
        table = whole._table[rows]
        functional.write_paged(self._tensors, values, table, starts, counts)
        return self._tensors, table

    def _commit(self, rows: Tensor, counts: Tensor | int) -> None:
        assert self._lengths is not None
        self._lengths.index_add_(0, rows, _per_row(counts, rows))


class PagedKVCache(Cache):
    """A cache for a whole model of latent attention. Give ``cache[i]`` to layer `i`.

    Each layer has room for ``num_blocks * block_size`` tokens, which the sequences share. A call
    that would need more raises `CacheFullError` and changes nothing.

    Args:
        batch_size: how many sequences it can hold at once; by default, as many as first arrive.
        dtype: of the latents and rotary keys; by default that of the activations.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 128,
        batch_size: int | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(batch_size, dtype)
        check_positive(num_blocks=num_blocks, block_size=block_size)
        self.num_blocks, self.block_size = num_blocks, block_size
        self._table: Tensor | None = None  # [batch, num_blocks]; all layers use the same places
        self._layers: dict[int, PagedLayerCache] = {}
        self._size_given = batch_size is not None

    def __getitem__(self, layer: int) -> PagedLayerCache:
        if layer not in self._layers:
            self._layers[layer] = PagedLayerCache(self)
        return self._layers[layer]

    def _forget_unused_size(self) -> None:
        """A batch that was refused, or has been freed, does not fix the size of the next."""
        batch = self._batch
        if self._size_given or self._table is None or batch.selected is not None or batch.captured:
            return
        if not any(lengths.any() for lengths in self._used_lengths()):
            self._batch.size = self._table = None
            for layer in self._layers.values():
                layer._lengths = None

    def _used_lengths(self) -> list[Tensor]:
        return [layer._lengths for layer in self._layers.values() if layer._lengths is not None]

    @property
    def lengths(self) -> list[int]:
        used, rows = self._used_lengths(), self._batch.rows
        return torch.stack(used).amin(0)[rows].tolist() if used else [0] * len(rows)

    @property
    def free_blocks(self) -> int:
        """How many blocks no sequence holds."""
        return self.num_blocks - (
            0 if self._table is None else int((self._table != UNASSIGNED).sum())
        )

    @property
    def nbytes(self) -> int:
        """Bytes reserved, of which the blocks never written are not resident."""
        return sum(t.nbytes for layer in self._layers.values() for t in layer._tensors)

    def free(self, row: int) -> None:
        """Empty one sequence. Its blocks and its row can then serve others."""
        with self.select([row]):
            self.truncate(0)

    @torch.inference_mode()  # which may write to tensors made in either mode
    def _cut(self, rows: list[int], limits: list[int]) -> None:
        if self._table is None:
            return
        for row, limit in zip(rows, limits, strict=True):
            for lengths in self._used_lengths():
                lengths[row].clamp_(max=limit)
            kept = max(int(lengths[row]) for lengths in self._used_lengths())
            self._table[row, -(-kept // self.block_size) :] = UNASSIGNED

    def __repr__(self) -> str:
        return (
            f"PagedKVCache(lengths={self.lengths}, free_blocks={self.free_blocks}, "
            f"num_blocks={self.num_blocks}, block_size={self.block_size})"
        )
