"""The dense linear map."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_rank, check_rows
from qmoe._runtime.memory import new_result
from qmoe.formats import QuantWeight, maps_input, out_features
from qmoe.functional._input_map import map_input, split_map
from qmoe.functional._op import define_op
from qmoe.functional._outer import grouped_outer
from qmoe.functional._weights import (
    Weight,
    as_stack,
    check_weight,
    check_width,
    flatten,
    project,
    unflatten,
    weight_schema,
)
from qmoe.functional._window import window_product
from qmoe.kernels import ops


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
    rounding = rounding_of(x, weight, round_weight)
    if maps_input(weight):
        weight, tensors = split_map(weight)
        x, out_dtype = map_input(x, *tensors), out_dtype or x.dtype
    return _op(x, bias, out_dtype, rounding, *flatten(weight))


def rounding_of(x: Tensor, weight: Weight, round_weight: bool) -> torch.dtype:
    if round_weight and isinstance(weight, QuantWeight) and weight.scheme.activations != "float":
        raise ValueError(
            f"round_weight: expected a scheme with float activations, got {weight.scheme}"
        )
    return x.dtype if round_weight and x.dtype in FLOATS else torch.float32


def _outputs(
    x: Tensor, bias: Tensor | None, dtype: torch.dtype | None, rounding: torch.dtype, *weight: Any
) -> Tensor:
    *rows, k = check_rows("x", x)
    check_rank("weight", weight[0], "N", "K")
    n, device = out_features(weight[0], k), x.device
    check_weight("weight", weight, (n,), k, device, any_packing=True)
    check("bias", bias, (n,), FLOATS, device)
    check_dtype("out_dtype", dtype or x.dtype, FLOATS)
    return new_result(x, (*rows, n), dtype or x.dtype)


def _definition(
    x: Tensor, bias: Tensor | None, _: Any, rounding: torch.dtype, *weight: Any
) -> Tensor:
    y = project(x, unflatten(weight, x.shape[-1]), rounding)
    return y if bias is None else y + bias


def _kernel(
    out: Tensor, x: Tensor, bias: Tensor | None, _: Any, rounding: torch.dtype, *weight: Any
) -> None:
    ops.linear(out, x, weight, x.shape[-1], bias, rounding=rounding)


def _gradient(
    grad: Tensor, wanted: Sequence[int], x: Tensor, bias: Any, _: Any, rounding: Any, *weight: Any
) -> dict[int, Tensor]:
    k, found = x.shape[-1], {}
    grad = grad.reshape(-1, grad.shape[-1])
    if 0 in wanted:
        found[0] = window_product(
            grad, None, as_stack(weight), k, transposed=True, rounding=rounding
        )
    if 1 in wanted:
        found[1] = grad.sum(0, dtype=torch.float32)
    if 4 in wanted and not weight[3]:
        found[4] = grouped_outer(grad, x.reshape(-1, k), None, out_dtype=weight[0].dtype)
    return found


_op = define_op(
    "linear",
    "Tensor x, Tensor? bias, ScalarType? out_dtype, ScalarType rounding, "
    + weight_schema("weight"),
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    gradient=_gradient,
)
