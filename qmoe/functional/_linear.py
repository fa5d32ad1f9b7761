"""The dense linear map."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_rank, check_rows
from qmoe._runtime.memory import new_result
from qmoe.formats import QuantWeight, Weight, codes_of, maps_input
from qmoe.functional._fp8 import round_apart, rounds_apart
from qmoe.functional._input_map import map_input, split_map
from qmoe.functional._op import Gradients, define_op
from qmoe.functional._outer import grouped_outer
from qmoe.functional._probes import like, rows_like, small, weight_like
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._weights import (
    as_stack,
    check_weight,
    check_width,
    project,
)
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
    rounding = rounding_of(x, weight, round_weight)
    if maps_input(weight):
        check_width(x, weight)
        weight, input_map = split_map(weight)
        x, out_dtype = map_input(x, input_map), out_dtype or x.dtype
    elif rounds_apart(weight, x.device):
        check_width(x, weight)
        (x, weight), out_dtype = round_apart(x, weight), out_dtype or x.dtype
    return _op(_Arguments(x, weight, bias, out_dtype, rounding))


def rounding_of(x: Tensor, weight: Weight, round_weight: bool) -> torch.dtype:
    if round_weight and isinstance(weight, QuantWeight) and weight.scheme.activations != "float":
        raise ValueError(
            f"round_weight: expected a scheme with float activations, got {weight.scheme}"
        )
    return x.dtype if round_weight and x.dtype in FLOATS else torch.float32


class _Arguments(NamedTuple):
    x: Tensor
    weight: Weight
    bias: Tensor | None
    out_dtype: torch.dtype | None
    rounding: torch.dtype


def _outputs(a: _Arguments) -> Tensor:
    check_width(a.x, a.weight)
    rows, device, dtype = check_rows("x", a.x)[:-1], a.x.device, a.out_dtype or a.x.dtype
    check_rank("weight", codes_of(a.weight), "N", "K")
    n = a.weight.shape[0]
    check_weight("weight", a.weight, (n,), device, any_packing=True)
    check("bias", a.bias, (n,), FLOATS, device)
    check_dtype("out_dtype", dtype, FLOATS)
    return new_result(a.x, (*rows, n), dtype)


def _definition(a: _Arguments) -> Tensor:
    y = project(a.x, a.weight, a.rounding)
    return y if a.bias is None else y + a.bias


def _kernel(out: Tensor, a: _Arguments) -> None:
    ops.linear(out, a.x, a.weight, a.bias, rounding=a.rounding)


def _probe(a: _Arguments) -> _Arguments:
    n, k = (small(size, a.weight) for size in a.weight.shape)
    rows = rows_like(a.x.numel() // a.x.shape[-1])
    return a._replace(
        x=like(a.x, rows, k), weight=weight_like(a.weight, n, k), bias=like(a.bias, n)
    )


def _gradient(grad: Tensor, wanted: Collection[str], a: _Arguments) -> Gradients:
    grad, found = grad.reshape(-1, grad.shape[-1]), {}
    if "x" in wanted:
        stack = as_stack(a.weight)
        found["x"] = sliced_linear(grad, stack, None, transposed=True, rounding=a.rounding)
    if "bias" in wanted:
        found["bias"] = grad.sum(0, dtype=torch.float32)
    if "weight" in wanted and isinstance(a.weight, Tensor):
        rows = a.x.reshape(-1, a.x.shape[-1])
        found["weight"] = grouped_outer(grad, rows, None, out_dtype=a.weight.dtype)
    return found


_op = define_op(
    "linear",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    probe=_probe,
    gradient=_gradient,
)
