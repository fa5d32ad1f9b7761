"""Memory that passes from one cache to the next, and with it the CUDA graphs that point into it."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.memory import allocate

_SHARE_OF_CARD = 16  # an arena keeps at most one part in so many of the GPU's memory
_MOST_BINDINGS = 8  # for each recording

_ONE_LEASE = threading.Lock()

_Identities = frozenset[tuple[Hashable, int]]  # of a cache's tensors, by name


def _identities(tensors: Mapping[Hashable, Tensor]) -> _Identities:
    return frozenset((name, id(tensor)) for name, tensor in tensors.items())


class Arena:
    """Tensors that serve one cache at a time.

    A cache that asks for the same shapes in the same order as an earlier one gets the same
    tensors. It knows nothing of that cache, and what it finds in them is as arbitrary as in new
    memory. So no result depends on the arena's past.

    Attributes:
        stream: the one whose order keeps a cache's last kernels before the next cache's first.
    """

    def __init__(self, device: torch.device, stream: Hashable) -> None:
        self.device, self.stream = device, stream
        self._limit = torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_CARD
        self._holder: Callable[[], object] = lambda: None
        self._kept: dict[Hashable, Tensor] = {}
        self._nbytes = 0
        self._bindings: weakref.WeakKeyDictionary[Any, dict[_Identities, Any]] = (
            weakref.WeakKeyDictionary()
        )

    def lease(self, holder: object) -> bool:
        """Serve `holder` for as long as it lives, unless an earlier one still does."""
        with _ONE_LEASE:
            if self._holder() is not None:
                return False
            self._holder = weakref.ref(holder)
        self._asked: Counter[Hashable] = Counter()
        self._lent: set[Hashable] = set()
        self._overflowed = False
        return True

    def take(self, purpose: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An empty tensor that the holder has not been given before."""
        kind = purpose, tuple(shape), dtype
        self._asked[kind] += 1
        self._lent.add(key := (kind, self._asked[kind]))
        if key in self._kept:
            return self._kept[key]
        try:
            tensor = allocate(shape, dtype, self.device)
        except torch.OutOfMemoryError:
            self._overflow()
            return allocate(shape, dtype, self.device)
        if self._nbytes + tensor.nbytes > self._limit:
            self._keep_only(self._lent)
        if self._nbytes + tensor.nbytes > self._limit:
            self._overflow()
        if not self._overflowed:
            self._nbytes += tensor.nbytes
            self._kept[key] = tensor
        return tensor

    def _overflow(self) -> None:
        """A part of a cache is of no use to the next one."""
        self._overflowed = True
        self._keep_only(set())

    def _keep_only(self, keys: set[Hashable]) -> None:
        kept = {key: tensor for key, tensor in self._kept.items() if key in keys}
        alive = set(map(id, kept.values()))
        # First, since a binding is found by the ids of tensors, which only `_kept` keeps unique.
        for bindings in list(self._bindings.values()):
            for identities in list(bindings):
                if not alive.issuperset(number for _, number in identities):
                    del bindings[identities]
        self._kept, self._nbytes = kept, sum(tensor.nbytes for tensor in kept.values())

    def binding(self, recording: object, tensors: Mapping[Hashable, Tensor]) -> Any:
        """What was kept for this recording on these very tensors, or None."""
        return self._bindings.get(recording, {}).get(_identities(tensors))

    def keep_binding(
        self, recording: object, tensors: Mapping[Hashable, Tensor], binding: object
    ) -> None:
        """Unless it would keep a tensor alive that is not the arena's."""
        if set(map(id, self._kept.values())).issuperset(map(id, tensors.values())):
            bindings = self._bindings.setdefault(recording, {})
            bindings[_identities(tensors)] = binding
            if len(bindings) > _MOST_BINDINGS:
                del bindings[next(iter(bindings))]
