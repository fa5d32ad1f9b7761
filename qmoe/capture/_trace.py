"""Running a step while noting every tensor operation, and anything that a replay would miss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

from qmoe._runtime.transfers import HostTracer, on_host

aten = torch.ops.aten

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# They give the host a tensor's values or address, and the dispatcher does not see it.
_HOST_READS = {
    *("tolist", "numpy", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__"),
    *("item", "__bool__", "__float__", "__index__", "__int__", "__repr__", "__reduce_ex__"),
    *("apply_", "map_", "map2_"),
}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_SUBSCRIPTS = {"__getitem__", "__setitem__"}  # they make a tensor of a list among the indices


class Slot(NamedTuple):
    """Stands for a tensor of whichever cache the step runs on, or for a view of one."""

    name: Hashable


class Call(NamedTuple):
    """One operation, on memory that stays in place.

    Attributes:
        op: an `OpOverload`, or a function that was given to `called_again` or `on_host`.
        results: the new tensors that it filled, by their place among its outputs.
        views: or the slots that its outputs define, if they are views of a cache's tensor.
        on_cache: whether its arguments include a `Slot`.
        on_host: whether it is a function that takes and gives copies in the host's memory.
    """

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: dict[int, Tensor]
    views: Sequence[Slot] = ()
    on_cache: bool = False
    on_host: bool = False


class _Traits(NamedTuple):
    name: str
    composite: bool  # made of other ops, of which some may read values on the host
    written: list[tuple[int, str]]  # the arguments that it changes in place


@functools.cache
def _traits(op: OpOverload) -> _Traits:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd
    composite = has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, own))
    arguments = enumerate(op._schema.arguments)
    written = [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]
    return _Traits(op.overloadpacket.__name__, composite, written)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def outputs_of(result: Any) -> Sequence[Any]:
    return (result,) if isinstance(result, Tensor) else tree_leaves(result)


def substitute(values: Iterable[Any], kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """An op's arguments, with those of a `kind` changed. Lists nest one deep at most."""
    return [
        change(value)
        if isinstance(value, kind)
        else substitute(value, kind, change)
        if type(value) in (list, tuple)
        else value
        for value in values
    ]


class Tracer(TorchDispatchMode, HostTracer):
    """Runs ops as usual, and keeps the `calls` that would repeat them.

    Attributes:
        refusal: why those would not be the same step, if so.
        externals: the tensors that it read or wrote and did not make, such as parameters.
    """

    supports_higher_order_operators = True

    def __init__(
        self, device: torch.device, inputs: Sequence[Tensor], cache: Mapping[Hashable, Tensor]
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.refusal: str | None = None
        self.externals: dict[int, Tensor] = {}
        self._device, self._inputs = device, set(map(_memory, inputs))
        self._slots = {id(tensor): Slot(name) for name, tensor in cache.items()}
        self._cache_memory = set(map(_memory, cache.values()))
        self._own, self._blank = set(self._inputs), set[int]()
        self._alive = [*inputs, *cache.values()]  # so that no id is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import the compiler, which takes seconds

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or op.namespace in ("c10d", "_c10d_functional"):
            self.refuse(f"it calls {op}")
        elif op is aten.tensor_split.tensor_indices_or_sections:
            self.refuse("it reads a tensor's values on the host, in tensor_split")
        elif any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            self.refuse("it draws from a torch.Generator, which it may have seeded")
        if self.refusal or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if (traits := _traits(op)).composite:
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = op(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # or `HostReads` would report the tracer itself
            self._note(op, traits, args, kwargs, outputs_of(result))
        return result

    def call_again(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        inference = torch.is_inference_mode_enabled()

        def call(*given: Tensor) -> Tensor:
            # A replay is in inference mode, which would mark the tensors that the function keeps.
            with torch._C._InferenceMode(inference):
                torch._C._set_grad_enabled(False)  # until the end of that block
                return function(*given)

        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = call(*tensors).clone()
            self._own.add(_memory(result))
            self._alive.append(result)
            kept = substitute(tensors, Tensor, self._kept)
            self.calls.append(Call(call, kept, {}, {0: result.detach()}))
        return result

    def call_on_host(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = on_host(function, *tensors)
            op = aten._to_copy.default  # what a replay does with the tensors
            if why := self._why_not(op, "on_host", [*tensors], [result]):
                self.refuse(why)
            if not self.refusal:
                memories = set(map(_memory, tensors))
                self._note_access(_traits(op), tensors, {}, memories)
                self._own.add(_memory(result))
                self._alive.append(result)
                kept, results = substitute(tensors, Tensor, self._kept), {0: result.detach()}
                on_cache = not memories.isdisjoint(self._cache_memory)
                self.calls.append(Call(function, kept, {}, results, (), on_cache, on_host=True))
        return result

    def _note(
        self,
        op: OpOverload,
        traits: _Traits,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        outputs: Sequence[Any],
    ) -> None:
        given: list[Tensor] = []
        substitute([*args, *kwargs.values()], Tensor, given.append)
        tensors = [t for t in outputs if isinstance(t, Tensor)]
        if why := self._why_not(op, traits.name, given, outputs):
            return self.refuse(why)
        self._alive += tensors
        memories = set(map(_memory, given))
        if op is aten.lift_fresh.default:
            return self._constant(tensors[0])
        if torch.Tag.inplace_view in op.tags:
            if traits.name == "set_" or not memories <= self._own - self._inputs:
                self.refuse(f"it changes a tensor's shape or storage in place, in {traits.name}")
            return None

        new = {i: t for i, t in enumerate(outputs) if t is not None and _memory(t) not in memories}
        self._own.update(map(_memory, new.values()))
        on_cache = not memories.isdisjoint(self._cache_memory)
        if traits.name in _ALLOCATIONS:
            return self._blank.update(map(_memory, new.values()))
        views: list[Slot] = []
        if tensors and not new and not traits.written:
            if not on_cache:
                self.externals |= {id(t): t for t in given if _memory(t) not in self._own}
                return None
            views = [Slot(("view", id(view))) for view in tensors]
        else:
            self._note_access(traits, args, kwargs, memories)
        self.calls.append(
            Call(
                op,
                substitute(args, Tensor, self._kept),
                dict(zip(kwargs, substitute(kwargs.values(), Tensor, self._kept), strict=True)),
                {i: tensor.detach() for i, tensor in new.items()},
                views,
                on_cache,
            )
        )
        self._slots |= zip(map(id, tensors), views, strict=False)
        return None

    def _why_not(
        self, op: OpOverload, name: str, given: list[Tensor], outputs: Sequence[Any]
    ) -> str | None:
        if not all(output is None or isinstance(output, Tensor) for output in outputs):
            return f"it reads a tensor's values on the host, in {name}"
        if name in _INDEXING:
            indices = given[1:] if name == "index" else given[1:-1]
            if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
                return "it indexes by a mask; use torch.where"
        elif torch.Tag.dynamic_output_shape in op.tags:
            return f"the shape of a result depends on values, in {name}"
        for tensor in (*given, *filter(torch.is_tensor, outputs)):
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                return f"it gives {name} a tensor that is not plain and dense"
            if tensor.device != self._device:
                return f"it uses both {self._device} and {tensor.device}, in {name}"
        return None

    def _note_access(
        self, traits: _Traits, args: Sequence[Any], kwargs: dict[str, Any], memories: set[int]
    ) -> None:
        written: list[Tensor] = []
        places = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.written]
        substitute(places, Tensor, written.append)
        self._blank.difference_update(map(_memory, written))
        if not self._inputs.isdisjoint(map(_memory, written)):
            self.refuse("it changes an input in place")
        only_shape = traits.name.startswith("new_") or traits.name.endswith("_like")
        if not (only_shape or self._blank.isdisjoint(memories)):
            self.refuse("it reads a tensor that something other than a torch op has filled")

    def _constant(self, tensor: Tensor) -> None:
        """A tensor made from Python's numbers. A later op may change it, so it is set each time."""
        if not tensor.untyped_storage().resizable():
            return  # it is a numpy array's own memory, and is read like a parameter
        self._own.add(_memory(tensor))
        self.calls.append(Call(aten.copy_.default, [tensor.detach(), tensor.clone()], {}, {}))

    def _kept(self, tensor: Tensor) -> Tensor | Slot:
        if (memory := _memory(tensor)) in self._own:
            return tensor.detach()  # an alias, since a later op may reshape this one in place
        if memory not in self._cache_memory:
            return self.externals.setdefault(id(tensor), tensor)
        if id(tensor) not in self._slots:
            self.refuse("it reaches into the cache")
        return self._slots.get(id(tensor), tensor)


def called_again(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """In a trace on a CPU: ``function(*tensors)``, whose Python each replay runs again.

    Only the result's shape must stay the same.
    """
    tracer = _get_current_dispatch_mode()
    assert isinstance(tracer, Tracer)
    return tracer.call_again(function, tensors)


def _lists_a_tensor(values: Iterable[Any]) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    return any(map(torch.is_tensor, tree_leaves(lists)))


class HostReads(TorchFunctionMode):
    """Tells a tracer of the ways to a tensor's values that pass the dispatcher by."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _FROM_LISTS:
            reads = _lists_a_tensor([*args, *(kwargs or {}).values()])
        elif name in _SUBSCRIPTS:
            reads = _lists_a_tensor(args[1] if isinstance(args[1], tuple) else [args[1]])
        else:
            reads = name in _HOST_READS
        if reads:
            self._tracer.refuse(f"it reads a tensor's values on the host, in {name}")
        return func(*args, **(kwargs or {}))
