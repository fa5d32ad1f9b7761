"""Registering an op with torch: its checks, its definition, its kernel and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe.kernels._backend import get_backend
from qmoe.kernels.cpu._library import BadValueError

_LIBRARY = torch.library.Library("qmoe", "DEF")

Function = Callable[..., Any]


def define_op(
    name: str,
    arguments: str,
    *,
    outputs: Function,
    definition: Function,
    kernel: Function | None = None,
    returns: str = "Tensor",
    differentiable: bool = True,
    gradient: Function | None = None,
) -> Function:
    """Create ``torch.ops.qmoe.<name>``.

    Args:
        outputs: checks the arguments and returns empty results. It is the shape function too.
        definition: the op in plain PyTorch: the oracle, the fallback and the gradient's source.
        kernel: ``kernel(results, *arguments)`` fills the results with compiled code.
        differentiable: whether the first result has a gradient.
        gradient: ``gradient(grad, wanted, *arguments)`` gives new tensors by the positions in
            `wanted`. Any that it leaves out come from the definition.
    """

    def anywhere(*args: Any) -> Any:
        empty, results = outputs(*args), definition(*args)
        # Copying gives the dtypes and strides that the shape function promises.
        for target, result in zip(_each(empty), _each(results), strict=True):
            target.copy_(result)
        return empty

    def on_cpu(*args: Any) -> Any:
        if kernel is None or get_backend() == "torch":
            return anywhere(*args)
        results = outputs(*args)
        try:
            kernel(results, *args)
        except BadValueError:
            pass
        else:
            return results
        return anywhere(*args)  # raises, and says which index it was

    op = _register(f"{name}({arguments}) -> {returns}", anywhere, outputs)
    _LIBRARY.impl(name, on_cpu, "CPU")
    if differentiable:
        _register_gradient(name, arguments, definition, gradient)
    return op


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

    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        args = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad) if needed]
        found = dict(zip(wanted, backward_op(grads[0], wanted, *args), strict=True))
        return tuple(found.get(i) for i in range(len(args)))

    torch.library.register_autograd(f"qmoe::{name}", backward, setup_context=remember, lib=_LIBRARY)
