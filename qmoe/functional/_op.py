"""Defining an op: its arguments, checks, definition, kernel and gradient, and how it is called."""

import contextlib
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from qmoe._runtime.devices import capturing, on_gpu
from qmoe.functional._guard import Guard
from qmoe.functional._refusal import without_gradient
from qmoe.functional._schema import Schema
from qmoe.functional._signature import is_observed, signature_of, wants_gradient
from qmoe.kernels import (
    BadValueError,
    CallObserver,
    LaunchObserver,
    MisalignedError,
    PreparedCall,
    PreparedLaunches,
    backend_choice,
    get_backend,
)

A = TypeVar("A", bound=tuple[Any, ...])
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...] | None)
Gradients = dict[str, Tensor]
_Prepared = PreparedCall | PreparedLaunches

_LIBRARY = torch.library.Library("qmoe", "DEF")
_CPU = torch.device("cpu")
_MOST_SIGNATURES = 1024  # of one op. A model has a few for each shape of its input.
_UNSEEN = object()

_OPS: dict[object, "Op[Any, Any]"] = {}


def define_op(
    name: str,
    arguments: type[A],
    *,
    outputs: Callable[[A], R],
    definition: Callable[[A], R],
    kernel: Callable[[R, A], None] | None = None,
    only_on: str | None = None,
    probe: Callable[[A], A] | None = None,
    differentiable: bool = True,
    gradient: Callable[[Tensor, Collection[str], A], Gradients] | None = None,
) -> Callable[[A], R]:
    """Create ``torch.ops.qmoe.<name>``, and return a function that calls it.

    Args:
        arguments: a NamedTuple of tensors, weights, scalars and further NamedTuples. A tensor that
            is changed in place is annotated `Written`.
        outputs: checks the arguments and returns empty results. It is the shape function too, and
            may read no tensor's values.
        definition: the op in plain PyTorch: the oracle, the fallback and the gradient's source.
        kernel: fills the results with compiled code.
        only_on: "cpu" or "gpu", if the other has no such kernel.
        probe: for a matmul, small arguments on which a GPU checks its kernel first; see `Guard`.
        differentiable: whether the first result has a gradient.
        gradient: ``gradient(grad, wanted, arguments)`` gives new tensors by the names in `wanted`.
            Any that it leaves out come from the definition.
    """
    op = Op(name, Schema(arguments), outputs, definition, kernel, only_on)
    if probe and kernel:
        op.guard = Guard(name, probe, outputs, definition, kernel)
    _OPS[op.overload] = op
    if differentiable:
        _register_gradient(op, gradient)
    return op.call


def detached(arguments: A) -> A:
    """For an op without a gradient. Tensors in weights and in nested tuples stay as they are."""
    values = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
    return type(arguments)(*values)


def kernel_of(
    overload: object, flat: Sequence[Any], device: torch.device
) -> Callable[[Any], None] | None:
    """What fills an op's results from these flat arguments, if it has a kernel on `device`."""
    if (op := _OPS.get(overload)) is None:
        return None
    if (kernel := op.kernel_for(arguments := op.schema.unflatten(flat), device)) is None:
        return None
    return lambda results: kernel(results, arguments)


class Op(Generic[A, R]):
    """An op, and the ways to call it.

    The first call of a signature goes through torch's dispatcher, as does any that something could
    be observing. Later ones reuse its packed struct or its launches, or else go straight to checks
    and kernel.
    """

    def __init__(
        self,
        name: str,
        schema: Schema,
        outputs: Callable[[A], R],
        definition: Callable[[A], R],
        kernel: Callable[[R, A], None] | None,
        only_on: str | None,
    ) -> None:
        self.name, self.schema, self.outputs, self.definition = name, schema, outputs, definition
        self._kernel, self._only_on, self._written = kernel, only_on, schema.written
        # By signature: its prepared call, or the device to run on, or None for the dispatcher.
        self._shortcuts: dict[tuple[Any, ...], _Prepared | torch.device | None] = {}
        self.guard: Guard | None = None
        self.with_gradient: Callable[..., R] | None = None

        returned = typing.get_type_hints(outputs)["return"]
        count = 1 if returned is Tensor else len(typing.get_args(returned))
        unflatten = schema.unflatten
        self.overload = _register(
            f"{name}({schema}) -> ({', '.join(['Tensor'] * count)})",
            lambda *flat: self._run(unflatten(flat), _device_of(flat)),
            lambda *flat: outputs(unflatten(flat)),
        )
        _LIBRARY.impl(name, lambda *flat: self._run(unflatten(flat), _CPU), "CPU")
        _LIBRARY.impl(name, lambda *flat: self._run(unflatten(flat), _device_of(flat)), "CUDA")

    def call(self, arguments: A) -> R:
        if is_compiling() or is_observed():
            return self.overload(*self.schema.flatten(arguments))
        if found := signature_of(arguments):
            signature, addresses = found
            shortcut = self._shortcuts.get(signature, _UNSEEN)
            if type(shortcut) is PreparedCall or type(shortcut) is PreparedLaunches:
                try:
                    results: Any = shortcut.run(addresses)
                except (BadValueError, MisalignedError):
                    pass  # the long way finds another kernel, or says which index it was
                else:
                    if self._written:
                        self._mark_written(arguments)
                    return results
            elif type(shortcut) is torch.device:
                return self._run(arguments, shortcut)
            elif shortcut is _UNSEEN:
                return self._first_call(arguments, signature, addresses)
        flat = self.schema.flatten(arguments)
        if self.with_gradient and wants_gradient(flat):
            return self.with_gradient(*flat)
        return self.overload(*flat)

    def kernel_for(self, arguments: A, device: torch.device) -> Callable[[R, A], None] | None:
        gpu = on_gpu(device)
        if self._only_on == ("cpu" if gpu else "gpu") or get_backend(device) == "torch":
            return None
        return self.guard.kernel_for(arguments, device) if gpu and self.guard else self._kernel

    def _first_call(self, arguments: A, signature: tuple[Any, ...], addresses: list[int]) -> R:
        # A tensor that serves twice has no one place in the struct. Such calls are kept apart, so
        # that they do not slow the others of their signature.
        if aliased := len(set(addresses)) < len(addresses):
            signature += ("aliased",)
            if type(device := self._shortcuts.get(signature)) is torch.device:
                return self._run(arguments, device)
        flat = self.schema.flatten(arguments)
        if capturing():  # the guard cannot check now, so what is launched must not be kept
            return self.overload(*flat)
        observer = LaunchObserver() if on_gpu(_device_of(flat)) else CallObserver()
        with observer.record():
            results = self.overload(*flat)
        if len(self._shortcuts) >= _MOST_SIGNATURES:
            self._shortcuts.clear()
        prepared = None if aliased else observer.prepare(addresses, _each(results))
        if signature[0] == backend_choice():  # or else another thread has just set the backend
            self._shortcuts[signature] = prepared or (
                None if self.schema.needs_conversion(flat) else _device_of(flat)
            )
        return results

    def _run(self, arguments: A, device: torch.device) -> R:
        if forward_ad._current_level >= 0:  # torch would take the missing tangent for zero
            raise RuntimeError(f"{self.name}: qmoe's ops have no forward-mode derivatives")
        results = self.outputs(arguments)
        if kernel := self.kernel_for(arguments, device):
            try:
                kernel(results, arguments)
            except BadValueError:
                kernel = None  # the definition raises, and says which index it was
        if not kernel:
            with _without_autocast(device):
                defined = self.definition(arguments)
            # Copying gives the dtypes and strides that the shape function promises.
            for target, result in zip(_each(results), _each(defined), strict=True):
                target.copy_(result)
        self._mark_written(arguments)
        return results

    def _mark_written(self, arguments: A) -> None:
        """Autograd cannot see what a kernel writes."""
        for name in self._written:
            torch.autograd.graph.increment_version(getattr(arguments, name))


def _device_of(flat: Sequence[Any]) -> torch.device:
    return next(arg for arg in flat if isinstance(arg, Tensor)).device


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """A definition says what is computed in fp32, and the kernels know nothing of autocast."""
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _without_saved_tensors_hooks() -> Iterator[None]:
    """`torch.func.vjp` refuses to run under them, as in a step that offloads its activations."""
    autograd, lifted = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        lifted.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(lifted):
            autograd._push_saved_tensors_default_hooks(*hooks)


def _each(results: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results or ()


def _register(schema: str, implementation: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qmoe::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qmoe, name).default


def _register_gradient(
    op: Op[A, R], shortcut: Callable[[Tensor, Collection[str], A], Gradients] | None
) -> None:
    """The gradient is an op of its own, so that a compiler need not trace it."""
    names = [slot.name for slot in op.schema.slots]

    def differentiate(grad: Tensor, wanted: Sequence[int], *flat: Any) -> Gradients:
        def result(*inputs: Tensor) -> Tensor:
            replaced = dict(zip(wanted, inputs, strict=True))
            arguments = op.schema.unflatten([replaced.get(i, arg) for i, arg in enumerate(flat)])
            return _each(op.definition(arguments))[0].to(grad.dtype)

        with _without_autocast(grad.device):
            pulled = torch.func.vjp(result, *(flat[i] for i in wanted))[1](grad)
        empty = shapes(grad, wanted, *flat)
        return {names[i]: to.copy_(g) for i, to, g in zip(wanted, empty, pulled, strict=True)}

    def gradients(grad: Tensor, wanted: Sequence[int], *flat: Any) -> list[Tensor]:
        named = {names[i] for i in wanted}
        found = shortcut(grad, named, op.schema.unflatten(flat)) if shortcut else {}
        if missing := [i for i in wanted if names[i] not in found]:
            found |= differentiate(grad, missing, *flat)
        return [
            found[names[i]].to(flat[i].dtype).reshape(flat[i].shape).contiguous() for i in wanted
        ]

    def shapes(grad: Tensor, wanted: Sequence[int], *flat: Any) -> list[Tensor]:
        return [flat[i].new_empty(flat[i].shape) for i in wanted]

    schema = f"{op.name}_backward(Tensor grad, int[] wanted, {op.schema}) -> Tensor[]"
    backward_op = _register(schema, gradients, shapes)

    def remember(ctx: Any, inputs: Sequence[Any], output: Any = None) -> None:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.no_grad(), _without_saved_tensors_hooks():
            results = backward_op(grads[0], wanted, *flat)
        if torch.is_grad_enabled():  # create_graph
            reason, sources = f"{op.name} has no second derivative", [flat[i] for i in wanted]
            results = [without_gradient(g, reason, grads[0], *sources) for g in results]
        found = dict(zip(wanted, results, strict=True))
        return tuple(found.get(i) for i in range(len(flat)))

    torch.library.register_autograd(op.overload, backward, setup_context=remember, lib=_LIBRARY)

    def forward(ctx: Any, *flat: Any) -> R:
        remember(ctx, flat)
        return op.call(op.schema.unflatten(flat))

    # The same for eager calls, without the dispatcher, whose cost grows with each flat argument.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"qmoe_{op.name}_", (torch.autograd.Function,), methods)
    op.with_gradient = function.apply
