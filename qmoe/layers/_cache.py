"""The keys and values that attention has seen, for a batch of sequences of any lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import check_positive
from qmoe._runtime.devices import capturing, index_tensor, on_gpu
from qmoe._runtime.memory import allocate, outside_inference_mode
from qmoe.functional import CacheFullError, checked_lengths
from qmoe.layers._batch import Batch, Cache, check_not_capturing

_GRANULE = 256  # tokens; capacity is a multiple of this
_Form = tuple[int, Sequence[int], torch.dtype]  # heads, the shape of one entry, and its dtype
_Indices = list[int] | Tensor


class LayerCache:
    """One attention layer's share of a `KVCache`. Get it as ``cache[i]``."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._tensors: list[Tensor] = []  # each [batch, heads, capacity, ...]
        self._known: list[int] = []
        self._on_card: Tensor | None = None  # a GPU counts the lengths too, for its graphs

    @property
    def _lengths(self) -> list[int]:
        if self._batch.captured and self._on_card is not None and not capturing():
            self._known = self._on_card.tolist()
        return self._known

    def _reserve(self, k: Tensor) -> tuple[Tensor, Tensor, _Indices, _Indices]:
        """Make room for keys ``[B, S, kv_heads, D]``; return keys, values, starts and slots."""
        rows, starts = self._admit(len(k))
        form = k.shape[2], k.shape[3:], self._batch.dtype or k.dtype
        self._make_room(max([0, *starts]) + k.shape[1], [form, form], k.device)
        if on_gpu(k.device):
            index, places = self._places_on_card(k.device)
            return self._tensors[0], self._tensors[1], places, index
        return self._tensors[0], self._tensors[1], starts, rows

    def _admit(self, count: int) -> tuple[list[int], list[int]]:
        rows = self._batch.admit(count)
        if not self._known:
            self._known = [0] * (self._batch.size or 0)
        lengths = self._lengths
        return rows, [lengths[row] for row in rows]

    def _places_on_card(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The rows that were admitted, and their lengths."""
        if self._on_card is None:
            check_not_capturing()
            with outside_inference_mode():
                self._on_card = index_tensor(self._known, device)
        index = self._batch.index(device)
        return index, self._on_card[index]

    # To latent attention these three make it a paged cache with one block for each sequence.
    def _rows_and_starts(self, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        known = self._admit(count)
        if on_gpu(device):
            return self._places_on_card(device)
        rows, starts = torch.tensor(known, dtype=torch.int64, device=device)
        return rows, starts

    def _write(
        self,
        rows: Tensor,
        starts: Tensor,
        counts: Tensor | int,
        floats: Sequence[Tensor],
        exact: Sequence[Tensor],
    ) -> tuple[list[Tensor], Tensor]:
        values = [*floats, *exact]
        dtypes = [self._batch.dtype or t.dtype for t in floats] + [t.dtype for t in exact]
        forms = [(1, t.shape[2:], dtype) for t, dtype in zip(values, dtypes, strict=True)]
        if isinstance(counts, Tensor):
            lengths, ends = counts, (starts + checked_lengths(counts, values[0].shape[1])).tolist()
        else:
            lengths, ends = None, [self._known[row] + counts for row in self._batch.rows]
        self._make_room(max([0, *ends]), forms, rows.device)
        stores, table = [t[:, 0] for t in self._tensors], rows[:, None]
        functional.write_paged(stores, values, table, starts, lengths)
        return stores, table

    def _commit(self, rows: Tensor, counts: Tensor | int) -> None:
        if not isinstance(counts, Tensor):
            return self._advance(counts)
        for row, count in zip(self._batch.rows, counts.tolist(), strict=True):
            self._known[row] += count
        if self._on_card is not None:
            self._on_card.index_add_(0, rows, counts.long())

    def _make_room(self, needed: int, forms: Sequence[_Form], device: torch.device) -> None:
        if self._tensors and needed <= self._tensors[0].shape[2]:
            return
        check_not_capturing()
        if self._tensors and self._batch.captured:
            raise CacheFullError(
                f"cache: has room for {self._tensors[0].shape[2]} tokens, not {needed}, and cannot "
                "grow once a CUDA graph has captured it; give it a capacity"
            )
        # Growing by half keeps the copying linear, and untouched pages cost no memory.
        asked = self._batch.capacity
        wanted = asked - 1 if needed <= asked else needed * 3 // 2
        batch, capacity = len(self._known), (max(wanted, 0) // _GRANULE + 1) * _GRANULE
        with outside_inference_mode():
            larger = [
                allocate((batch, heads, capacity, *rest), dtype, device)
                for heads, rest, dtype in forms
            ]
        for new, old in zip(larger, self._tensors, strict=False):
            for row, used in enumerate(self._known):
                new[row, :, :used] = old[row, :, :used]
        self._tensors = larger
        self._batch.allocations += 1

    def _advance(self, length: int, replayed: bool = False) -> None:
        """A step that was `replayed` has moved the GPU's count itself."""
        rows = self._batch.rows
        if torch.compiler.is_compiling():  # torch 2.11 cannot put a symbolic int into a list
            chosen = [len([r for r in rows if r == i]) for i in range(len(self._known))]
            self._known = [n + length * c for n, c in zip(self._known, chosen, strict=True)]
        else:
            for row in rows:
                self._known[row] += length
        if self._on_card is None or replayed:
            return
        if self._batch.selected is None:
            self._on_card += length
        else:
            index = self._batch.index(self._on_card.device)
            self._on_card.index_add_(0, index, torch.full_like(index, length))

    def _cut(self, rows: list[int], limits: list[int]) -> None:
        lengths = self._lengths
        for row, limit in zip(rows if lengths else (), limits, strict=False):
            lengths[row] = min(lengths[row], limit)
        if self._on_card is not None:
            self._on_card.copy_(index_tensor(lengths, self._on_card.device))


class KVCache(Cache):
    """A cache for a whole model. Give ``cache[i]`` to attention layer `i`; it grows as needed.

    Args:
        batch_size: how many sequences it holds; by default, as many as first arrive.
        dtype: of the stored keys and values; by default that of the activations.
        capacity: tokens to reserve for each sequence at once. In a CUDA graph of your own it
            cannot grow.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        capacity: int | None = None,
    ) -> None:
        super().__init__(batch_size, dtype)
        if capacity is not None:
            check_positive(capacity=capacity)
            self._batch.capacity = capacity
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
        used = [layer._lengths for layer in self._layers.values() if layer._known]
        return [min((lengths[row] for lengths in used), default=0) for row in self._batch.rows]

    @property
    def nbytes(self) -> int:
        """Bytes reserved, of which the part not yet written is not resident."""
        return sum(t.nbytes for layer in self._layers.values() for t in layer._tensors)

    def _cut(self, rows: list[int], limits: list[int]) -> None:
        for layer in self._layers.values():
            layer._cut(rows, limits)

    def _layout(self) -> tuple[list[int], int]:
        """Changes whenever a kernel would be given other memory."""
        return self._batch.rows, self._batch.allocations

    def _starts_with_room(self, length: int) -> list[int] | None:
        """`lengths`, if all layers agree on them and none has to grow for `length` more tokens."""
        first, *others = self._layers.values()
        lengths = first._lengths
        if not first._tensors or any(layer._lengths != lengths for layer in others):
            return None
        starts = [lengths[row] for row in self._batch.rows]
        room = min(layer._tensors[0].shape[2] for layer in self._layers.values())
        return starts if max([0, *starts]) + length <= room else None

    def _advance(self, length: int) -> None:
        """After a replay."""
        for layer in self._layers.values():
            layer._advance(length, replayed=True)

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths}, nbytes={self.nbytes})"
