"""The float grouped matmul, and fp32 accumulation of its weight's gradient."""

from typing import Any

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import check_choice, check_rank
from qmoe.functional import divert_weight_gradient
from qmoe.npu._common import GroupList, ends_of, renaming
from qmoe.npu._product import sum_by_group


def npu_gmm(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    group_type: int = 0,
    gemm_fusion: bool = False,
    original_weight: Tensor | None = None,
) -> Tensor:
    """``x[m] @ weight[g] + bias[g]`` in float, with gradients for `x` and `weight`.

    Args:
        group_type: 0 groups the rows of `x`, with `weight` ``[G, K, N]``. -1 is a plain matmul. 2
            groups the K of ``[M, K]`` and ``[K, N]``, and gives ``[G, M, N]``.
        gemm_fusion: the backward pass adds the weight's gradient to the fp32
            ``original_weight.main_grad``, instead of handing it to autograd.
    """
    return _gmm(x, weight, bias, group_list, 0, group_type, gemm_fusion, original_weight)


def npu_gmm_v2(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    group_type: int = 0,
    gemm_fusion: bool = False,
    original_weight: Tensor | None = None,
) -> Tensor:
    """`npu_gmm` with counts in `group_list`."""
    return _gmm(x, weight, bias, group_list, 1, group_type, gemm_fusion, original_weight)


def _gmm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: GroupList,
    list_type: int,
    group_type: int,
    fused: bool,
    owner: Any,
) -> Tensor:
    check_choice("group_type", group_type, (0, -1, 2))
    if torch.is_grad_enabled():
        if bias is not None and bias.requires_grad:
            raise ValueError("bias: expected one that needs no gradient, as on Ascend")
        if group_type != 0 and (x.requires_grad or weight.requires_grad):
            raise ValueError(f"group_type: only 0 has gradients, got {group_type}")
    check_rank("x", x, "M", "K")

    if group_type == -1:
        matrix = weight[0] if weight.ndim == 3 and len(weight) == 1 else weight
        check_rank("weight", matrix, "K", "N")
        return functional.linear(x, matrix.T, None if bias is None else bias.flatten())
    ends = ends_of("group_list", groups, list_type, x)
    if group_type == 2:
        if bias is not None:
            raise ValueError("bias: expected None with a group_type of 2")
        return sum_by_group(x, weight, ends)

    check_rank("weight", weight, "G", "K", "N")
    if not fused:
        return functional.grouped_linear(x, weight.mT, ends, bias)
    if owner is None:
        raise ValueError(
            "original_weight: expected the parameter that has main_grad, for gemm_fusion"
        )

    def accumulate(x: Tensor, dy: Tensor, ends: Tensor) -> Tensor | None:
        grad = getattr(owner, "main_grad", None)
        # Megatron keeps a stack of matrices in two dimensions, of which `weight` is a view.
        if grad is not None and grad.shape == owner.shape and owner.ndim < 3:
            viewed = (
                grad.is_contiguous() and weight.is_contiguous() and grad.numel() == weight.numel()
            )
            grad = grad.view(weight.shape) if viewed else grad
        _add_weight_gradient("original_weight.main_grad", grad, x, dy, ends)
        if not hasattr(owner, "grad_added_to_main_grad"):
            return None
        owner.grad_added_to_main_grad = True
        return torch.zeros_like(weight)  # so that the hooks which Megatron relies on still run

    y = functional.grouped_linear(x, weight.detach().mT, ends, bias)
    return divert_weight_gradient(y, x, weight, ends, accumulate)


def _add_weight_gradient(
    name: str, grad: Tensor | None, x: Tensor, dy: Tensor, ends: Tensor
) -> None:
    groups, k, n = len(ends), check_rank("x", x, "M", "K")[1], check_rank("dy", dy, "M", "N")[1]
    if grad is not None and grad.shape == (groups * k, n):
        grad = grad.view(groups, k, n)
    if grad is None or grad.shape != (groups, k, n):
        raise ValueError(
            f"{name}: expected shape {[groups, k, n]} or {[groups * k, n]}, "
            f"got {None if grad is None else list(grad.shape)}"
        )
    with renaming(out=name, a="x", b="dy"):
        functional.add_grouped_outer_(grad, x, dy, ends)


def npu_groupmatmul_add_fp32(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor) -> None:
    """``grad[g] += x[R].T @ dy[R]`` in place, where `R` are the rows of group `g`.

    Args:
        grad: fp32 ``[G, K, N]`` or ``[G * K, N]``.
    """
    with renaming(group_list="grouplist"):
        _add_weight_gradient("grad", grad, x, dy, ends_of("grouplist", grouplist, 0, x))


def npu_grouped_matmul_add_(
    self: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """`npu_groupmatmul_add_fp32` into `self`, which it returns. `weight` is that function's `dy`.

    Of the options only `group_list_type` may be changed: 1 means counts.
    """
    check_choice("transpose_x", transpose_x, (True,))
    check_choice("transpose_weight", transpose_weight, (False,))
    check_choice("group_type", group_type, (2,))
    with renaming(dy="weight"):
        _add_weight_gradient(
            "self", self, x, weight, ends_of("group_list", group_list, group_list_type, x)
        )
    return self


def npu_grouped_matmul_add(
    self: Tensor,
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    *,
    transpose_x: bool = True,
    transpose_weight: bool = False,
    group_type: int = 2,
    group_list_type: int = 0,
) -> Tensor:
    """`npu_grouped_matmul_add_` on a copy of `self`."""
    return npu_grouped_matmul_add_(
        self.clone(memory_format=torch.contiguous_format),
        x,
        weight,
        group_list,
        transpose_x=transpose_x,
        transpose_weight=transpose_weight,
        group_type=group_type,
        group_list_type=group_list_type,
    )
