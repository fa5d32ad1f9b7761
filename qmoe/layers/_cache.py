"""The keys and values that attention has seen, for a batch of sequences of any lengths."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qmoe.formats._memory import allocate
from qmoe.functional._checks import FLOATS, check_dtype, check_positive

_GRANULE = 256  # tokens; capacity is a multiple of this


@dataclass
class _Batch:
    """What the layers of one cache have in common."""

    size: int | None
    dtype: torch.dtype | None
    selected: list[int] | None = None
    allocations: int = 0

    @property
    def rows(self) -> list[int]:
        return list(range(self.size or 0)) if self.selected is None else self.selected


class LayerCache:
    """One attention layer's share of a `KVCache`. Get it as ``cache[i]``."""

    def __init__(self, batch: _Batch) -> None:
        self._batch = batch
        self._tensors: list[Tensor] = []  # keys and values, [batch, kv_heads, capacity, D]
        self._lengths: list[int] = []

    def _reserve(self, k: Tensor) -> tuple[Tensor, Tensor, list[int], list[int]]:
        """Make room for keys ``[B, S, kv_heads, D]``; return keys, values, starts and slots."""
        count, length, heads, dim = k.shape
        batch = self._batch
        if batch.size is None:
            batch.size = count
        rows = batch.rows
        if count != len(rows):
            raise ValueError(f"cache: expected a batch of {len(rows)} sequences, got {count}")
        if not self._lengths:
            self._lengths = [0] * batch.size
        starts = [self._lengths[row] for row in rows]
        needed = max([0, *starts]) + length
        if not self._tensors or needed > self._tensors[0].shape[2]:
            # Growing by half keeps the copying linear, and untouched pages cost no memory.
            capacity = (needed * 3 // 2 // _GRANULE + 1) * _GRANULE
            self._grow(k, (batch.size, heads, capacity, dim))
        return self._tensors[0], self._tensors[1], starts, rows

    def _grow(self, like: Tensor, shape: tuple[int, ...]) -> None:
        # An inference tensor could not be written to once that mode has ended.
        compiling = torch.compiler.is_compiling()
        with contextlib.nullcontext() if compiling else torch.inference_mode(False):
            larger = [
                allocate(shape, self._batch.dtype or like.dtype, like.device) for _ in range(2)
            ]
        for new, old in zip(larger, self._tensors, strict=False):
            for row, used in enumerate(self._lengths):
                new[row, :, :used] = old[row, :, :used]
        self._tensors = larger
        self._batch.allocations += 1

    def _advance(self, length: int) -> None:
        for row in self._batch.rows:
            self._lengths[row] += length


class KVCache:
    """A cache for a whole model. Give ``cache[i]`` to attention layer `i`; it grows as needed.

    Args:
        batch_size: how many sequences it holds; by default, as many as first arrive.
        dtype: of the stored keys and values; by default that of the activations.
    """

    def __init__(self, batch_size: int | None = None, *, dtype: torch.dtype | None = None) -> None:
        if batch_size is not None:
            check_positive(batch_size=batch_size)
        if dtype is not None:
            check_dtype("dtype", dtype, FLOATS)
        self._batch = _Batch(batch_size, dtype)
        self._layers: dict[int, LayerCache] = {}
        self._recorded_step: Any = None  # the decoder's; it points into this cache's memory

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_recorded_step": None}

    def __getitem__(self, layer: int) -> LayerCache:
        if layer not in self._layers:
            self._layers[layer] = LayerCache(self._batch)
        return self._layers[layer]

    __iter__ = None  # or Python would iterate by __getitem__, which never runs out

    @property
    def lengths(self) -> list[int]:
        """How many tokens each (selected) sequence has, which is the position of its next one."""
        used = [layer._lengths for layer in self._layers.values() if layer._lengths]
        return [min((lengths[row] for lengths in used), default=0) for row in self._batch.rows]

    @property
    def nbytes(self) -> int:
        """Bytes reserved, of which the part not yet written is not resident."""
        return sum(t.nbytes for layer in self._layers.values() for t in layer._tensors)

    def truncate(self, length: int | Sequence[int]) -> None:
        """Forget all but the first `length` tokens: one number, or one per (selected) sequence."""
        rows = self._batch.rows
        limits = [length] * len(rows) if isinstance(length, int) else list(length)
        if len(limits) != len(rows) or any(limit < 0 for limit in limits):
            raise ValueError(f"length: expected 1 or {len(rows)} non-negative ints, got {length}")
        for layer in self._layers.values():
            for row, limit in zip(rows if layer._lengths else (), limits, strict=False):
                layer._lengths[row] = min(layer._lengths[row], limit)

    @contextlib.contextmanager
    def select(self, rows: Sequence[int]) -> Iterator[None]:
        """Within the block, a batch holds these sequences only. So none ever needs padding."""
        batch, rows = self._batch, list(rows)
        if len(set(rows)) != len(rows) or not all(0 <= row < (batch.size or 0) for row in rows):
            raise ValueError(
                f"rows: expected different ones below batch_size = {batch.size}, got {rows}"
            )
        before, batch.selected = batch.selected, rows
        try:
            yield
        finally:
            batch.selected = before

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
