"""Noticing that a model is no longer the one that was recorded.

The check runs at every step, when the weights have just pushed all of Python out of the CPU's
caches. So a `Fingerprint` first compares addresses in C++. Only if one differs, or if the kernels
were not built, does Python look for what has changed.
"""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any, cast

import torch
from torch import Tensor, nn

from qmoe.capture._reach import CONSTANTS, Reach, View
from qmoe.kernels import Fingerprint

# Its hooks stay on a model for good, and only serve a step that returns more than its logits.
_COLLECTS_OUTPUTS = "transformers.utils.output_capturing"


def _storage_facts(tensors: Sequence[Tensor]) -> list[list[int]]:
    """What moving a tensor's storage, or assigning to its ``.data``, can change."""
    facts = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous
    return [list(map(fact, tensors)) for fact in facts]


def _has_version(tensor: Tensor) -> bool:
    try:
        return tensor._version >= 0
    except RuntimeError:  # it was made in inference mode
        return False


def _has_equality(value: object) -> bool:
    return any("__eq__" in vars(base) for base in type(value).__mro__[:-1])


def _dict_of(view: View) -> dict[str, Any] | None:
    """The dict whose values are the view's, if the collector gives them all and nothing else."""
    mapping = view.mapping
    if type(mapping) is MappingProxyType:  # of a class
        [mapping] = gc.get_referents(mapping)
    listed = type(mapping) is dict and len(gc.get_referents(mapping)) == len(mapping)
    return cast(dict[str, Any], mapping) if listed else None


class _Values:
    """What `read` gave at first, to compare with what it gives later."""

    def __init__(self, read: Callable[[], list[Any]], reach: Reach) -> None:
        self._read, self._values = read, read()
        # `==` is quicker than `is`, and does for constants and for what has no equality of its own.
        self._places = [
            i
            for i, value in enumerate(self._values)
            if id(value) in reach.objects and _has_equality(value)
        ]
        self._identical = [self._values[i] for i in self._places]

    def same(self) -> bool:
        if len(values := self._read()) != len(self._values):
            return False
        if not all(map(operator.is_, map(values.__getitem__, self._places), self._identical)):
            return False
        try:
            return values == self._values
        except (RuntimeError, TypeError, ValueError):  # a tensor or an array has replaced a number
            return False

    def same_objects(self) -> bool:
        """Apart from constants. Anything else that is equal now could change later."""
        pairs = zip(self._read(), self._values, strict=False)
        return all(new is old or type(new) in CONSTANTS for new, old in pairs)


class Watch:
    """What can be reached from some `parts`, as it was when the watch was made.

    The values in tensors are left out, since a replay reads those.

    Attributes:
        foreign: names something that qmoe did not write, and so cannot vouch for.
    """

    def __init__(self, parts: Sequence[object], trusted: Sequence[str] = ()) -> None:
        reach = Reach(parts, trusted)
        self.foreign, self._parts, self._hooks = reach.foreign, parts, reach.hooks
        self._views, self._before = reach.views, [list(view.items) for view in reach.views]
        self._dicts = [found for found in map(_dict_of, self._views) if found is not None]
        others = [view.items for view in self._views if _dict_of(view) is None]
        self._in_dicts = _Values(functools.partial(gc.get_referents, *self._dicts), reach)
        self._elsewhere = _Values(lambda: functools.reduce(operator.iadd, others, []), reach)

        met = reach.objects.values()
        self._modules = [value for value, _ in met if isinstance(value, nn.Module)]
        self._classes = list(map(type, self._modules))
        self._names = {key: name for key, (_, name) in reach.objects.items()}
        self._tensors: list[Tensor] = []
        self._versioned: list[Tensor] = []
        self._facts = _storage_facts([])
        self._fingerprint: Fingerprint | None = None
        self.add_tensors(value for value, _ in met if type(value) in (Tensor, nn.Parameter))

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Watch the storage of these too, which a step has read from somewhere."""
        known = set(map(id, self._tensors))
        new = [t for t in tensors if id(t) not in known and t.layout == torch.strided]
        self._tensors = self._tensors + new
        self._versioned = self._versioned + [t for t in new if _has_version(t)]
        self._facts = list(map(operator.add, self._facts, _storage_facts(new)))
        self._comparisons = 0

    def versions(self) -> list[int]:
        """How often the tensors have been edited in place, as far as torch counts that."""
        return list(map(operator.attrgetter("_version"), self._versioned))

    def hooked(self) -> bool:
        """After `change`."""
        if self._fingerprint is not None:
            return False
        hooks = (hook for each in filter(None, self._hooks) for hook in list(each.values()))
        return any(getattr(hook, "__module__", None) != _COLLECTS_OUTPUTS for hook in hooks)

    def wants_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self._tensors)

    def change(self, parts: Sequence[object]) -> str | None:
        """The name of something that has changed, if anything has."""
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            return "a part of the model"
        if not self._elsewhere.same():
            return self._changed_value()
        known = self._fingerprint
        if known is not None and known.tensors is self._tensors and known.holds():
            return None
        # It is taken first, so that it cannot include what another thread changes meanwhile.
        self._fingerprint, fingerprint = None, self._new_fingerprint()
        if not self._in_dicts.same():
            return self._changed_value()
        if (classes := list(map(type, self._modules))) != self._classes:
            return f"the class of {self._differing(self._modules, classes, self._classes)}"
        if (facts := _storage_facts(self._tensors)) != self._facts:
            now, before = (zip(*each, strict=True) for each in (facts, self._facts))
            return f"the storage of {self._differing(self._tensors, now, before)}"
        self._fingerprint = None if self.hooked() else fingerprint
        return None

    def _new_fingerprint(self) -> Fingerprint | None:
        """Ever less often, if values keep making way for equal ones."""
        self._comparisons += 1
        if self._comparisons.bit_count() > 1 or not Fingerprint.available():
            return None
        fingerprint = Fingerprint([*self._dicts, *self._modules, *self._hooks], self._tensors)
        return fingerprint if self._in_dicts.same_objects() else None

    def _changed_value(self) -> str:
        for view, before in zip(self._views, self._before, strict=True):
            if len(now := list(view.items)) != len(before):
                return view.name
            for i, (new, old) in enumerate(zip(now, before, strict=True)):
                if new is not old and not (type(new) is type(old) in (int, bytes) and new == old):
                    return ".".join([view.name, *list(view.mapping or ())[i : i + 1]])
        return "an attribute"

    def _differing(self, objects: Sequence[Any], now: Iterable[Any], before: Iterable[Any]) -> str:
        rows = zip(objects, now, before, strict=False)
        first = next((value for value, new, old in rows if new != old), None)
        return self._names.get(id(first), "a tensor that the step reads")
