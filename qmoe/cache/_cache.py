"""The caches: a record of some sequences, and each layer's share."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from qmoe._runtime.checks import check_dtype, check_ints, check_positive
from qmoe.cache import _contents, _migration, _snapshot
from qmoe.cache._blocks import Blocks
from qmoe.cache._editing import Atomic, Padded, Selection, truncate
from qmoe.cache._layer import LayerCache, PagedLayerCache
from qmoe.cache._pool import Pool, Share
from qmoe.cache._sequences import Sequences
from qmoe.cache._snapshot import Snapshot
from qmoe.functional import CACHE_DTYPES

_Self = TypeVar("_Self", bound="Cache")


class Cache:
    """What `KVCache` and `PagedKVCache` have in common."""

    _layer_class = LayerCache

    def __init__(
        self,
        batch_size: int | None,
        dtype: torch.dtype | None,
        rolling: bool,
        capacity: int = 0,
        blocks: tuple[int, int] | None = None,
    ) -> None:
        if batch_size is not None:
            check_positive(batch_size=batch_size)
        if dtype is not None:
            check_dtype("dtype", dtype, CACHE_DTYPES)
        self._sequences = sequences = Sequences(batch_size, paged=blocks is not None)
        paged = None if blocks is None else Blocks(*blocks, sequences)
        self._pool = Pool(sequences, {}, paged, dtype, bool(rolling), capacity, bool(batch_size))
        self._pool.cache = weakref.ref(self)
        self._layers: dict[Hashable, LayerCache] = {}

    __iter__ = None  # or Python would iterate by __getitem__, which never runs out

    def __getitem__(self, layer: Hashable) -> LayerCache:
        """A layer's share, which is made when it is first asked for."""
        if layer not in self._layers:
            if isinstance(layer, Tensor):  # whose hash is its identity, so it would find nothing
                raise TypeError("layer: expected an int or another hashable value, got a tensor")
            share = self._pool.shares.setdefault(layer, Share())
            self._layers[layer] = self._layer_class(self._pool, share)
        return self._layers[layer]

    @property
    def batch_size(self) -> int | None:
        """How many sequences it holds. Unless it is set, the first call decides."""
        self._sequences.note("it reads cache.batch_size")
        return self._sequences.size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        check_positive(batch_size=size)
        self._pool.expect(size)
        if self._sequences.size != size:
            raise ValueError(f"cache: expected {size} sequences, got {self._sequences.size}")

    @property
    def lengths(self) -> list[int]:
        """How many tokens each (selected) sequence has, which is the position of its next one."""
        sequences = self._sequences
        sequences.note("it reads cache.lengths; use cache[i].positions")
        used: list[list[int]] = []
        for share in self._pool.shares.values():
            if (lengths := sequences.lengths(share.count)) and not (used and lengths is used[-1]):
                used.append(lengths)
        if len(used) == 1:
            return [used[0][row] for row in sequences.rows]
        return [min([lengths[row] for lengths in used] or [0]) for row in sequences.rows]

    @property
    def recurrent(self) -> bool:
        """Whether a layer keeps recurrent state in it, which `truncate` cannot shorten."""
        return any(share.states or share.slots for share in self._pool.shares.values())

    @property
    def nbytes(self) -> int:
        """Bytes reserved, of which the part not yet written is not resident."""
        self._sequences.note("it reads cache.nbytes")
        return sum(t.nbytes for t in self._pool.tensors().values())

    def truncate(self, length: int | Sequence[int] | Tensor) -> None:
        """Forget all but the first `length` tokens: one number, or one per (selected) sequence.

        If a layer has recurrent state, or has dropped tokens that it would need, this raises a
        ValueError and changes nothing. A length of 0 always works.
        """
        rows = self._sequences.rows
        single = getattr(length, "ndim", None) == 0 or isinstance(length, int)
        limits = check_ints("length", [length] * len(rows) if single else length)
        if len(limits) != len(rows) or any(limit < 0 for limit in limits):
            raise ValueError(f"length: expected 1 or {len(rows)} non-negative ints, got {length}")
        truncate(self._pool, dict(zip(rows, limits, strict=True)))

    def snapshot(self) -> Snapshot:
        """The point that the (selected) sequences have reached, for `restore`.

        It copies only recurrent state, so its cost does not depend on their lengths.
        """
        return _snapshot.take(self._pool)

    def restore(self, snapshot: Snapshot) -> None:
        """Take the sequences of a snapshot back to it, recurrent state included.

        A snapshot serves any number of times, until one of its sequences goes back further. Then,
        or inside `atomic`, or if a rolling layer has dropped tokens that it would need, this raises
        a ValueError and changes nothing.
        """
        _snapshot.restore(self._pool, snapshot)

    def select(self, rows: Sequence[int] | Tensor) -> contextlib.AbstractContextManager[None]:
        """Within the block, a batch holds these sequences only, in this order."""
        return Selection(self._sequences, check_ints("rows", rows))

    def padded(self, lengths: Sequence[int] | Tensor) -> contextlib.AbstractContextManager[None]:
        """Within the block, only the first ``lengths[b]`` tokens of a call's row `b` are real.

        The rest may be any tokens. They are not kept, and their results mean nothing. A layer that
        keeps state through ``cache[i].state`` raises `PaddingError`.
        """
        return Padded(self._pool, check_ints("lengths", lengths))

    def atomic(self) -> contextlib.AbstractContextManager[None]:
        """If the block fails or is interrupted, take back what it added, in every layer."""
        return Atomic(self._pool)

    def repeat(self: _Self, count: int) -> _Self:
        """A new cache that has each (selected) sequence `count` times in a row.

        So a prefix that many prompts share is read only once.
        """
        return self._repeat(count)

    def _repeat(self: _Self, count: int, **settings: Any) -> _Self:
        check_positive(count=count)
        if self._sequences.size is None:
            raise ValueError("cache: has no sequences to repeat yet")
        sources = [row for row in self._sequences.rows for _ in range(count)]
        contents = self.__getstate__() | {"selected": None} | settings
        return self._copy(contents, sources, {})

    def _copy(
        self: _Self, contents: dict[str, Any], sources: list[int] | None, memo: dict[int, Any]
    ) -> _Self:
        twin = memo[id(self)] = self._filled(object.__new__(type(self)), contents, sources)
        for owner in twin._with_layers():  # last, since they may refer to the cache
            vars(owner).update(copy.deepcopy(owner._attributes(), memo))
        return twin

    @staticmethod
    def _filled(cache: _Self, contents: dict[str, Any], sources: list[int] | None) -> _Self:
        if contents["format"] > _contents.FORMAT_VERSION:
            raise ValueError(f"cache: has format {contents['format']}, which needs a newer qmoe")
        Cache.__init__(cache, None, *(contents[name] for name in _contents.SETTINGS))
        vars(cache).update(contents["attributes"])
        _contents.load(cache._pool, contents, sources)
        for name, attributes in contents.get("layer_attributes", {}).items():
            vars(cache[name]).update(attributes)
        return cache

    def __getstate__(self) -> dict[str, Any]:
        self._sequences.note("it copies the cache")
        of_layers = {name: layer._attributes() for name, layer in self._layers.items()}
        added = {"attributes": self._attributes(), "layer_attributes": of_layers}
        return _contents.dump(self._pool) | added

    def _with_layers(self) -> list[Cache | LayerCache]:
        return [self, *self._layers.values()]

    def _attributes(self) -> dict[str, Any]:
        """Those that a user has set on it."""
        own = "_sequences", "_pool", "_layers"
        return {name: value for name, value in vars(self).items() if name not in own}

    def __deepcopy__(self: _Self, memo: dict[int, Any]) -> _Self:
        return self._copy(self.__getstate__(), None, memo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._filled(self, state if "format" in state else _migration.from_first(state), None)


class KVCache(Cache):
    """A cache for a whole model. Give ``cache[i]`` to layer `i`; it grows as needed.

    Args:
        batch_size: how many sequences it holds; by default, as many as first arrive.
        dtype: of the stored keys and values; by default that of the activations. With
            ``torch.int8`` each head of each token has a scale, and latent attention keeps bf16.
        capacity: tokens to reserve for each sequence at once. In a CUDA graph of your own it
            cannot grow.
        rolling: a layer with a sliding window keeps only about its window. `truncate` then cannot
            go far back, except to 0.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        capacity: int | None = None,
        rolling: bool = False,
    ) -> None:
        if capacity is not None:
            check_positive(capacity=capacity)
        super().__init__(batch_size, dtype, rolling, capacity or 0)

    def __repr__(self) -> str:
        return f"KVCache(lengths={self.lengths}, nbytes={self.nbytes})"


class PagedKVCache(Cache):
    """A cache of fixed size, whose blocks go to whichever sequences need them.

    Each layer has room for ``num_blocks * block_size`` tokens, which the sequences share. A call
    that would need more raises `CacheFullError`, and that layer changes nothing. `atomic` also
    takes back what earlier layers have kept.

    Args:
        batch_size: how many sequences it can hold at once; by default, as many as first arrive.
        dtype: as for `KVCache`.
        rolling: as for `KVCache`. Layers with a window then take no blocks.
    """

    _layer_class = PagedLayerCache

    def __init__(
        self,
        num_blocks: int,
        block_size: int = 128,
        batch_size: int | None = None,
        *,
        dtype: torch.dtype | None = None,
        rolling: bool = False,
    ) -> None:
        check_positive(num_blocks=num_blocks, block_size=block_size)
        super().__init__(batch_size, dtype, rolling, blocks=(num_blocks, block_size))

    @property
    def _blocks(self) -> Blocks:
        assert self._pool.blocks is not None
        return self._pool.blocks

    @property
    def num_blocks(self) -> int:
        """How many blocks it has."""
        self._sequences.note("it reads cache.num_blocks")
        return self._blocks.count

    @property
    def block_size(self) -> int:
        """Tokens in a block."""
        self._sequences.note("it reads cache.block_size")
        return self._blocks.size

    @property
    def free_blocks(self) -> int:
        """How many blocks no sequence holds."""
        self._sequences.note("it reads cache.free_blocks")
        return self._blocks.free

    def free(self, row: int) -> None:
        """Empty one sequence. Its blocks and its row can then serve others."""
        with self.select([row]):
            self.truncate(0)

    def repeat(self, count: int, *, num_blocks: int | None = None) -> PagedKVCache:
        """A new cache that has each (selected) sequence `count` times in a row.

        The copies share the blocks that are full, so a prefix is stored only once.

        Args:
            num_blocks: of the new cache; by default as many as this one has.
        """
        num_blocks = self.num_blocks if num_blocks is None else num_blocks
        check_positive(num_blocks=num_blocks)
        return self._repeat(count, blocks=(num_blocks, self.block_size))

    def __repr__(self) -> str:
        return (
            f"PagedKVCache(lengths={self.lengths}, free_blocks={self.free_blocks}, "
            f"num_blocks={self.num_blocks}, block_size={self.block_size})"
        )
