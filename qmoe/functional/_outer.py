"""Each group's sum of outer products: the gradient of a grouped weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.functional._checks import check_groups, group_slices
from qmoe.functional._op import define_op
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
    return _op(a, b, group_list, out_dtype or a.dtype)


def add_grouped_outer_(out: Tensor, a: Tensor, b: Tensor, group_list: Tensor | None) -> None:
    """``out += grouped_outer(a, b, group_list)`` for an fp32 `out`. It has no gradient."""
    _add_op(out.detach(), a.detach(), b.detach(), group_list)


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


def _shape(a: Tensor, b: Tensor, ends: Tensor | None) -> tuple[int, int, int]:
    (m, n), (_, k) = check_rank("a", a, "M", "N"), check_rank("b", b, "M", "K")
    check_dtype("a", a.dtype, FLOATS)
    check("b", b, (m, k), FLOATS, a.device)
    return check_groups(ends, a.device), n, k


def _outputs(a: Tensor, b: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
    shape = _shape(a, b, ends)
    check_dtype("out_dtype", dtype, FLOATS)
    return new_result(a, shape, dtype)


def _definition(a: Tensor, b: Tensor, ends: Tensor | None, *_: Any) -> Tensor:
    return torch.stack([a[rows].float().T @ b[rows].float() for rows in group_slices(ends, len(a))])


def _kernel(out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None, _: Any) -> None:
    ops.outer(out, a, b, ends, accumulate=False)


def _add_outputs(out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None) -> None:
    check("out", out, _shape(a, b, ends), (torch.float32,), a.device)


def _add_definition(out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None) -> None:
    out += _definition(a, b, ends)


def _add_kernel(_: None, out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None) -> None:
    if out.is_contiguous():
        ops.outer(out, a, b, ends, accumulate=True)
    elif out.mT.is_contiguous():
        ops.outer(out.mT, b, a, ends, accumulate=True)
    else:
        out += _op(a, b, ends, torch.float32)


_op = define_op(
    "grouped_outer",
    "Tensor a, Tensor b, Tensor? group_list, ScalarType out_dtype",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
)
_add_op = define_op(
    "add_grouped_outer_",
    "Tensor(a!) out, Tensor a, Tensor b, Tensor? group_list",
    returns="()",
    outputs=_add_outputs,
    definition=_add_definition,
    kernel=_add_kernel,
    differentiable=False,
)
