"""Linear maps, dense and grouped."""

from typing import Any

import torch
from torch import Tensor

from qmoe.formats._memory import new_result
from qmoe.formats._scheme import BLOCK, Scheme
from qmoe.functional._checks import (
    FLOATS,
    INDICES,
    check,
    check_dtype,
    check_rank,
    check_rows,
    group_slices,
)
from qmoe.functional._op import define_op
from qmoe.functional._weights import (
    Weight,
    as_float,
    check_weight,
    check_width,
    flatten,
    project,
    unflatten,
    unstack,
    weight_schema,
)
from qmoe.kernels.cpu import _ops as ops


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    round_weight: bool = False,
) -> Tensor:
    """``y = x @ W.T + bias``, with `x` quantized first if the weight's scheme says so.

    Args:
        x: ``[..., K]``.
        weight: ``[N, K]``. A float weight need not have the dtype of `x`.
        bias: ``[N]``.
        out_dtype: that of `x` by default.
        round_weight: round W to the dtype of `x` before the product, as Ascend's weight-only
            matmul does. Slower and less exact; for comparing with that hardware.
    """
    check_width(x, weight)
    return _dense_op(x, bias, out_dtype, round_weight, *flatten(weight))


def grouped_linear(
    x: Tensor,
    weight: Weight,
    group_list: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """``y[m] = x[m] @ W[g].T + bias[g]``, where `g` is the group of row `m`.

    Args:
        x: ``[M, K]``, sorted by group: floats, or int8 codes together with `x_scale`.
        weight: ``[G, N, K]``.
        group_list: ``[G]``, where each group ends. Rows after the last group give zeros.
        bias: ``[G, N]``.
        x_scale: ``[M]``, the dequant scale of each row of codes.
        out_dtype: by default that of `x`, or fp32 for codes.
    """
    check_width(x, weight)
    return _grouped_op(x, group_list, bias, x_scale, out_dtype, *flatten(weight))


def _result(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    check_dtype("out_dtype", dtype, FLOATS)
    return new_result(x, shape, dtype)


def _dense_outputs(
    x: Tensor, bias: Tensor | None, dtype: torch.dtype | None, round_weight: bool, *weight: Any
) -> Tensor:
    *rows, k = check_rows("x", x)
    n, device = check_rank("weight", weight[0], "N", "K")[0], x.device
    check_weight("weight", weight, (n,), k, device)
    check("bias", bias, (n,), FLOATS, device)
    if round_weight and weight[3] and Scheme.parse(weight[3]).activations != "float":
        raise ValueError(f"round_weight: expected a scheme with float activations, got {weight[3]}")
    return _result(x, (*rows, n), dtype or x.dtype)


def _dense_definition(
    x: Tensor, bias: Tensor | None, dtype: torch.dtype | None, round_weight: bool, *weight: Any
) -> Tensor:
    y = project(x, unflatten(weight, x.shape[-1]), x.dtype if round_weight else torch.float32)
    return y if bias is None else y + bias


def _dense_kernel(
    out: Tensor, x: Tensor, bias: Tensor | None, _: Any, round_weight: bool, *weight: Any
) -> None:
    ops.linear(out, x, weight, bias, round_weight=round_weight)


def _grouped_outputs(
    x: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    dtype: torch.dtype | None,
    *weight: Any,
) -> Tensor:
    m, k = check_rank("x", x, "M", "K")
    groups, n, _ = check_rank("weight", weight[0], "G", "N", "K")
    check_weight("weight", weight, (groups, n), k, x.device)
    check("group_list", ends, (groups,), INDICES, x.device)
    check("bias", bias, (groups, n), FLOATS, x.device)
    if x_scale is None:
        check_dtype("x (without x_scale)", x.dtype, FLOATS)
        return _result(x, (m, n), dtype or x.dtype)
    check_dtype("x (with x_scale)", x.dtype, (torch.int8,))
    check("x_scale", x_scale, (m,), FLOATS, x.device)
    if not weight[3] or Scheme.parse(weight[3]).group_size % BLOCK:
        raise ValueError(
            f"weight: int8 x needs integer weights, per channel or in groups of a multiple of "
            f"{BLOCK}, got {weight[3] or weight[0].dtype}"
        )
    return _result(x, (m, n), dtype or torch.float32)


def _grouped_definition(
    x: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    dtype: torch.dtype | None,
    *weight: Any,
) -> Tensor:
    matrices = unstack(unflatten(weight, x.shape[1]))
    y = x.new_zeros((len(x), weight[0].shape[1]), dtype=torch.float32)
    for g, rows in enumerate(group_slices(ends, len(x))):
        if rows.start == rows.stop:
            continue
        if x_scale is None:
            part = project(x[rows], matrices[g])
        else:
            part = x[rows].float() @ as_float(matrices[g]).T * x_scale[rows, None]
        y[rows] = part if bias is None else part + bias[g]
    return y


def _grouped_kernel(
    out: Tensor,
    x: Tensor,
    ends: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    _: Any,
    *weight: Any,
) -> None:
    ops.linear(out, x, weight, bias, ends, x_scale)


_dense_op = define_op(
    "linear",
    f"Tensor x, Tensor? bias, ScalarType? out_dtype, bool round_weight, {weight_schema('weight')}",
    outputs=_dense_outputs,
    definition=_dense_definition,
    kernel=_dense_kernel,
)
_grouped_op = define_op(
    "grouped_linear",
    "Tensor x, Tensor group_list, Tensor? bias, Tensor? x_scale, ScalarType? out_dtype, "
    + weight_schema("weight"),
    outputs=_grouped_outputs,
    definition=_grouped_definition,
    kernel=_grouped_kernel,
)
