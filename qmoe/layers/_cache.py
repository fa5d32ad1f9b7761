"""The keys and values that attention has seen, for a batch of sequences of any lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe import functional
from qmoe.formats._memory import allocate
from qmoe.functional._paging import checked_lengths
from qmoe.layers._batch import Batch, Cache, outside_inference_mode

_GRANULE = 256  # tokens; capacity is a multiple of this
_Form = tuple[int, Sequence[int], torch.dtype]  # heads, the shape of one entry, and its dtype


class LayerCache:
    """One attention layer's share of a `KVCache`. Get it as ``cache[i]``."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tensors: list[Tensor] = []  # each [batch, heads, capacity, ...]
        self._lengths: list[int] = []

    def _reserve(self, k: Tensor) -> tuple[Tensor, Tensor, list[int], list[int]]:
        """Make room for keys ``[B, S, kv_heads, D]``; return keys, values, starts and slots."""
        rows, starts = self._admit(len(k))
        form = k.shape[2], k.shape[3:], self._batch.dtype or k.dtype
        self._make_room(max([0, *starts]) + k.shape[1], [form, form], k.device)
        return self._tensors[0], self._tensors[1], starts, rows

    def _admit(self, count: int) -> tuple[list[int], list[int]]:
        rows = self._batch.admit(count)
        if not self._lengths:
            self._lengths = [0] * (self._batch.size or 0)
        return rows, [self._lengths[row] for row in rows]

    # To latent attention these three make it a paged cache with one block for each sequence.
    def _rows_and_starts(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        rows, starts = torch.tensor(self._admit(count), dtype=torch.int64, device=device)
        return rows, starts

    def _write(
        self,
        rows: Tensor,
        starts: Tensor,
        counts: Tensor,
        floats: Sequence[Tensor],
        exact: Sequence[Tensor],
    ) -> tuple[list[Tensor], Tensor]:
        values = [*floats, *exact]
        dtypes = [self._batch.dtype or t.dtype for t in floats] + [t.dtype for t in exact]
        forms = [(1, t.shape[2:], dtype) for t, dtype in zip(values, dtypes, strict=True)]
        ends = starts + checked_lengths(counts, values[0].shape[1])
        self._make_room(max([0, *ends.tolist()]), forms, rows.device)
        stores, table = [t[:, 0] for t in self._tensors], rows[:, None]
        functional.write_paged(stores, values, table, starts, counts)
        return stores, table

    def _commit(self, rows: Tensor, counts: Tensor) -> None:
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            self._lengths[row] += count

    def _make_room(self, needed: int, forms: Sequence[_Form], device: torch.device) -> None:
        if self._tensors and needed <= self._tensors[0].shape[2]:
            return
        # Growing by half keeps the copying linear, and untouched pages cost no memory.
        batch, capacity = len(self._lengths), (needed * 3 // 2 // _GRANULE + 1) * _GRANULE
        with outside_inference_mode():
            larger = [
                allocate((batch, heads, capacity, *rest), dtype, device)
                for heads, rest, dtype in forms
            ]
        for new, old in zip(larger, self._tensors, strict=False):
            for row, used in enumerate(self._lengths):
                new[row, :, :used] = old[row, :, :used]
        self._tensors = larger
        self._batch.allocations += 1

    def _advance(self, length: int) -> None:
        for row in self._batch.rows:
            self._lengths[row] += length


class KVCache(Cache):
    """A cache for a whole model. Give ``cache[i]`` to attention layer `i`; it grows as needed.

    Args:
        batch_size: how many sequences it holds; by default, as many as first arrive.
        dtype: of the stored keys and values; by default that of the activations.
    """

    def __init__(self, batch_size: int | None = None, *, dtype: torch.dtype | None = None) -> None:
        super().__init__(batch_size, dtype)
        self._layers: dict[int, LayerCache] = {}
        self._recorded_step: Any = None  # the decoder's; it points into this cache's memory

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recorded_step": None}

    def __getitem__(self, layer: int) -> LayerCache:
        if layer not in self._layers:
            self._layers[layer] = LayerCache(self._batch)
        return self._layers[layer]

    @property
    def lengths(self) -> list[int]:
        used = [layer._lengths for layer in self._layers.values() if layer._lengths]
        return [min((lengths[row] for lengths in used), default=0) for row in self._batch.rows]

    @property
    def nbytes(self) -> int:
        """Bytes reserved, of which the part not yet written is not resident."""
        return sum(t.nbytes for layer in self._layers.values() for t in layer._tensors)

    def _cut(self, rows: list[int], limits: list[int]) -> None:
        for layer in self._layers.values():
            for row, limit in zip(rows if layer._lengths else (), limits, strict=False):
                layer._lengths[row] = min(layer._lengths[row], limit)

    def _layout(self) -> tuple[list[int], int]:
        """Changes whenever a kernel would be given other memory."""
        return self._batch.rows, self._batch.allocations

    def _starts_with_room(self, length: int) -> list[int] | None:
        """`lengths`, if all layers agree on them and none has to grow for `length` more tokens."""
        first, *others = self._layers.values()
        if not first._tensors or any(layer._lengths != first._lengths for layer in others):
            return None
        starts = [first._lengths[row] for row in self._batch.rows]
        room = min(layer._tensors[0].shape[2] for layer in self._layers.values())
        return starts if max([0, *starts]) + length <= room else None

    def _advance(self, length: int) -> None:
        for layer in self._layers.values():
            layer._advance(length)

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths}, nbytes={self.nbytes})"
