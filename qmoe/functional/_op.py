"""Registering an op with torch: its checks, its definition, its kernel and its gradient."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from qmoe._runtime.devices import on_gpu
from qmoe.functional._refusal import without_gradient
from qmoe.kernels import BadValueError, get_backend

_LIBRARY = torch.library.Library("qmoe", "DEF")
_CPU = torch.device("cpu")

Function = Callable[..., Any]

_KERNELS: dict[object, tuple[Function | None, str | None]] = {}


def define_op(
    name: str,
    arguments: str,
    *,
    outputs: Function,
    definition: Function,
    kernel: Function | None = None,
    only_on: str | None = None,
    returns: str = "Tensor",
    differentiable: bool = True,
    gradient: Function | None = None,
) -> Function:
    """Create ``torch.ops.qmoe.<name>``.

    Args:
        outputs: checks the arguments and returns empty results. It is the shape function too.
        definition: the op in plain PyTorch: the oracle, the fallback and the gradient's source.
        kernel: ``kernel(results, *arguments)`` fills the results with compiled code.
        only_on: "cpu" or "gpu", if the other has no such kernel.
        differentiable: whether the first result has a gradient.
        gradient: ``gradient(grad, wanted, *arguments)`` gives new tensors by the positions in
            `wanted`. Any that it leaves out come from the definition.
    """

    def anywhere(*args: Any) -> Any:
        _refuse_forward_mode(name)
        with _without_autocast(args):
            empty, results = outputs(*args), definition(*args)
        # Copying gives the dtypes and strides that the shape function promises.
        for target, result in zip(_each(empty), _each(results), strict=True):
            target.copy_(result)
        return empty

    def compiled(device: torch.device, args: Sequence[Any]) -> Any:
        if (fill := kernel_of(op, device)) is None:
            return anywhere(*args)
        _refuse_forward_mode(name)
        results = outputs(*args)
        try:
            fill(results, *args)
        except BadValueError:
            pass
        else:
            return results
        return anywhere(*args)  # raises, and says which index it was

    op = _register(f"{name}({arguments}) -> {returns}", anywhere, outputs)
    _KERNELS[op] = kernel, only_on
    _LIBRARY.impl(name, lambda *args: compiled(_CPU, args), "CPU")
    _LIBRARY.impl(name, lambda *args: compiled(_device_of(args), args), "CUDA")
    if differentiable:
        _register_gradient(name, arguments, definition, gradient)
    return op


def kernel_of(op: object, device: torch.device) -> Function | None:
    """What fills an op's results on `device`, as ``kernel(results, *arguments)``, if anything."""
    kernel, only_on = _KERNELS.get(op, (None, None))
    elsewhere = only_on and only_on != ("gpu" if on_gpu(device) else "cpu")
    return None if elsewhere or get_backend(device) == "torch" else kernel


def _refuse_forward_mode(name: str) -> None:
    """torch would take the missing tangent of a custom op for zero."""
    if forward_ad._current_level >= 0:
        raise RuntimeError(f"{name}: qmoe's ops have no forward-mode derivatives")


def _device_of(args: Sequence[Any]) -> torch.device:
    return next(arg for arg in args if isinstance(arg, Tensor)).device


def _without_autocast(args: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """A definition says what is computed in fp32, and the kernels know nothing of autocast."""
    device = _device_of(args).type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()


def _each(results: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results or ()


def _register(schema: str, implementation: Function, fake: Function) -> Function:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qmoe::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qmoe, name).default


def _register_gradient(
    name: str, arguments: str, definition: Function, shortcut: Function | None
) -> None:
    """The gradient is an op of its own, so that a compiler need not trace it."""

    def differentiate(grad: Tensor, wanted: Sequence[int], *args: Any) -> dict[int, Tensor]:
        def result(*inputs: Tensor) -> Tensor:
            replaced = dict(zip(wanted, inputs, strict=True))
            results = definition(*(replaced.get(i, arg) for i, arg in enumerate(args)))
            return _each(results)[0].to(grad.dtype)

        with _without_autocast(args):
            pulled = torch.func.vjp(result, *(args[i] for i in wanted))[1](grad)
        empty = shapes(grad, wanted, *args)
        return {i: to.copy_(g) for i, to, g in zip(wanted, empty, pulled, strict=True)}

    def gradients(grad: Tensor, wanted: Sequence[int], *args: Any) -> list[Tensor]:
        found = shortcut(grad, wanted, *args) if shortcut else {}
        if rest := [i for i in wanted if i not in found]:
            found |= differentiate(grad, rest, *args)
        return [found[i].to(args[i].dtype).reshape(args[i].shape).contiguous() for i in wanted]

    def shapes(grad: Tensor, wanted: Sequence[int], *args: Any) -> list[Tensor]:
        return [args[i].new_empty(args[i].shape) for i in wanted]

    schema = f"{name}_backward(Tensor grad, int[] wanted, {arguments}) -> Tensor[]"
    backward_op = _register(schema, gradients, shapes)

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
        ctx.others = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        args = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        with torch.no_grad():
            results = backward_op(grads[0], wanted, *args)
        if torch.is_grad_enabled():  # create_graph
            reason, sources = f"{name} has no second derivative", [args[i] for i in wanted]
            results = [without_gradient(g, reason, grads[0], *sources) for g in results]
        found = dict(zip(wanted, results, strict=True))
        return tuple(found.get(i) for i in range(len(args)))

    torch.library.register_autograd(f"qmoe::{name}", backward, setup_context=remember, lib=_LIBRARY)
