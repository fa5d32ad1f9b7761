"""What a cache does around a one-token step that is recorded, or replayed without Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qmoe.cache._cache import Cache, KVCache, PagedKVCache
from qmoe.cache._editing import begin, end
from qmoe.cache._layer import recorded_span

_Result = TypeVar("_Result")


class Step:
    """A cache, as the capture machinery needs it.

    A recording reads the rows and their lengths from tensors, so it serves any cache of one form.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache, self._pool, self._sequences = cache, cache._pool, cache._sequences

    def atomically(self, run: Callable[[], _Result]) -> _Result:
        """`Cache.atomic`, with no moment at which an interrupt could leave it half done."""
        checkpoint = begin(self._pool)
        try:
            result = run()
        except BaseException:
            end(self._pool, checkpoint, failed=True)
            raise
        end(self._pool, checkpoint, failed=False)
        return result

    @property
    def selected(self) -> list[int] | None:
        """The rows of the `Cache.select` block that is open, if one is."""
        return self._sequences.rows if self._sequences.selected else None

    def why_not(self, batch: int) -> str | None:
        """Why this step cannot be a replay, if so."""
        sequences = self._sequences
        if sequences.behind:
            return "a CUDA graph or a compiled model of your own counts the cache's tokens"
        if sequences.padding is not None:
            return "the call is padded"
        self._shares = [share for share in self._pool.shares.values() if share.count.lengths]
        if not self._shares or batch != len(sequences.rows):
            return "the cache has not held these sequences yet"
        self._lengths = lengths = self._shares[0].count.lengths
        for share in self._shares:
            if share.count.lengths is not lengths and share.count.lengths != lengths:
                return "the cache's layers are not all at the same position"
            share.count.lengths = lengths
            for state in share.states.values():
                if not state.filled.issuperset(sequences.rows):
                    return "a sequence has no recurrent state yet"
        return None

    def why_not_ours(self) -> str | None:
        """Whether a user has added something to the cache, which a recording would not follow."""
        cache = self._cache
        if type(cache) not in (KVCache, PagedKVCache):
            return f"the cache is of a subclass, {type(cache).__name__}"
        for owner in cache._with_layers():
            for name in owner._attributes():
                return f"the cache has an attribute of your own, {name}; use cache[i].state"
        return None

    def prepare(self, device: torch.device) -> Hashable:
        """After `why_not`: do the host's part of the step. Returns the cache's form."""
        sequences, count = self._sequences, self._shares[0].count
        sequences.index(device), sequences.starts(count, device)
        span = recorded_span(sequences.places(count).longest + 1)
        form: list[Any] = [sequences.paged, *self._pool.shares]
        for share in self._pool.shares.values():
            form.append(bool(share.count.lengths))
            if (store := share.store) is not None:
                store.make_room(1, 1)
                form += store.form, store.window
                if store.form.kind == "append":  # whose torch ops have sizes among their arguments
                    form += span, store.size, store.width
                elif store.form.kind == "latent" and len(store.tensors) > 2:  # an indexer's
                    form.append(span)
            for name, state in share.states.items():
                state.save()
                form += name, state.values.shape[1:], state.values.dtype
        return tuple(form)

    @property
    def bound(self) -> WeakKeyDictionary[Any, Any]:
        """A place for what points into `tensors`. It is emptied when they change."""
        if self._sequences.bound is None:
            self._sequences.bound = WeakKeyDictionary()
        return self._sequences.bound

    def tensors(self) -> dict[Hashable, Tensor]:
        """All of the cache's memory that a step can touch."""
        found = self._pool.tensors() | {name: t for name, (_, t) in self._sequences.sent.items()}
        if self._pool.blocks is not None and self._pool.blocks.selection is not None:
            found["table"] = self._pool.blocks.selection
        return found

    def trace(self, run: Callable[[], _Result]) -> tuple[_Result, str | None]:
        """After `prepare`: run the step in Python. Also returns what a replay would miss."""
        sequences = self._sequences
        expected = sequences.added(self._lengths, 1)
        sequences.tracing, sequences.host_use = True, None
        try:
            result = run()
        finally:
            sequences.tracing = False
            for share in self._pool.shares.values():
                sequences.update_counters([share.count])
        used = [share for share in self._pool.shares.values() if share.count.lengths]
        if used != self._shares or any(share.count.lengths != expected for share in used):
            return result, sequences.host_use or "it does not advance each layer's cache by one"
        return result, sequences.host_use

    def advance(self) -> None:
        """After `prepare` and a replay: count its token."""
        lengths = self._sequences.added(self._lengths, 1)
        counts = [share.count for share in self._shares]
        for count in counts:
            count.lengths = lengths
        self._sequences.update_counters(counts)
