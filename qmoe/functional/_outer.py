"""Each group's sum of outer products: the gradient of a grouped weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.functional._checks import check_groups, group_slices
from qmoe.functional._op import define_op
from qmoe.functional._schema import Written
from qmoe.kernels import ops


def grouped_outer(
    a: Tensor, b: Tensor, group_list: Tensor | None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """``out[g] = a[R].T @ b[R]``, where `R` are the rows of group `g`, summed in fp32.

    With ``a = dy`` and ``b = x`` it is the gradient of `grouped_linear`'s weight.

    Args:
        a, b: ``[M, N]`` and ``[M, K]``, which give ``[G, N, K]``.
        group_list: ``[G]``, where each group ends; None means one group.
        out_dtype: that of `a` by default.
    """
    return _op(_Arguments(a, b, group_list, out_dtype or a.dtype))


def add_grouped_outer_(out: Tensor, a: Tensor, b: Tensor, group_list: Tensor | None) -> None:
    """``out += grouped_outer(a, b, group_list)`` for an fp32 `out`. It has no gradient."""
    _add_op(_AddArguments(out.detach(), a.detach(), b.detach(), group_list))


def divert_weight_gradient(
    y: Tensor, x: Tensor, weight: Tensor, ends: Tensor, receive: Callable[..., Tensor | None]
) -> Tensor:
    """`y`, computed from a detached `weight`, whose gradient will be ``receive(x, dy, ends)``."""
    wanted = torch.is_grad_enabled() and weight.requires_grad
    return _Divert.apply(y, x, weight, ends, receive) if wanted else y


class _Divert(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, ends: Tensor, receive: Any
    ) -> Tensor:
        ctx.save_for_backward(x, ends)
        ctx.receive = receive
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, ends = ctx.saved_tensors
        return grads[0], None, ctx.receive(x, grads[0], ends), None, None


class _Arguments(NamedTuple):
    a: Tensor
    b: Tensor
    group_list: Tensor | None
    out_dtype: torch.dtype


class _AddArguments(NamedTuple):
    out: Written
    a: Tensor
    b: Tensor
    group_list: Tensor | None


def _shape(args: _Arguments | _AddArguments) -> tuple[int, int, int]:
    (m, n), (_, k) = check_rank("a", args.a, "M", "N"), check_rank("b", args.b, "M", "K")
    check_dtype("a", args.a.dtype, FLOATS)
    check("b", args.b, (m, k), FLOATS, args.a.device)
    return check_groups(args.group_list, args.a.device), n, k


def _outputs(args: _Arguments) -> Tensor:
    shape = _shape(args)
    check_dtype("out_dtype", args.out_dtype, FLOATS)
    return new_result(args.a, shape, args.out_dtype)


def _definition(args: _Arguments | _AddArguments) -> Tensor:
    groups = group_slices(args.group_list, len(args.a))
    return torch.stack([args.a[rows].float().T @ args.b[rows].float() for rows in groups])


def _kernel(out: Tensor, args: _Arguments) -> None:
    ops.outer(out, args.a, args.b, args.group_list, accumulate=False)


def _add_outputs(args: _AddArguments) -> None:
    check("out", args.out, _shape(args), (torch.float32,), args.a.device)


def _add_definition(args: _AddArguments) -> None:
    args.out.add_(_definition(args))


def _add_kernel(_: None, args: _AddArguments) -> None:
    out, a, b, ends = args
    if out.is_contiguous():
        ops.outer(out, a, b, ends, accumulate=True)
    elif out.mT.is_contiguous():
        ops.outer(out.mT, b, a, ends, accumulate=True)
    else:
        out += grouped_outer(a, b, ends, out_dtype=torch.float32)


_op = define_op(
    "grouped_outer", _Arguments, outputs=_outputs, definition=_definition, kernel=_kernel
)
_add_op = define_op(
    "add_grouped_outer_",
    _AddArguments,
    outputs=_add_outputs,
    definition=_add_definition,
    kernel=_add_kernel,
    differentiable=False,
)
