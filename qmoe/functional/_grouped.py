"""The grouped linear map: rows sorted by group, and a matrix for each group."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.checks import (
    FLOATS,
    INDICES,
    can_read,
    check,
    check_choice,
    check_dtype,
    check_rank,
    check_rows,
)
from qmoe._runtime.memory import new_result
from qmoe.formats import (
    BLOCK,
    QuantWeight,
    Weight,
    codes_of,
    maps_input,
    packing_of,
    restacked,
    unpack_int4,
)
from qmoe.functional._activation import FUNCTIONS
from qmoe.functional._checks import group_slices
from qmoe.functional._fp8 import round_apart, rounds_apart
from qmoe.functional._input_map import check_map, mapped, split_map
from qmoe.functional._linear import rounding_of
from qmoe.functional._op import Gradients, define_op
from qmoe.functional._outer import add_grouped_outer_, divert_weight_gradient, grouped_outer
from qmoe.functional._probes import ends_like, like, rows_like, small, weight_like
from qmoe.functional._quantize import saturate_int8
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._sort import sort_by_expert
from qmoe.functional._weights import (
    as_float,
    check_weight,
    check_width,
    project,
    unstack,
)
from qmoe.kernels import ACTIVATIONS, ops, sums_exactly


def grouped_linear(
    x: Tensor,
    weight: Weight,
    group_list: Tensor,
    bias: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    round_weight: bool = False,
    main_grad: Tensor | None = None,
) -> Tensor:
    """``y[m] = activation(x[m] @ W[g].T + bias[g])``, where `g` is the group of row `m`.

    Integer codes times int8 weights with one scale per output are summed exactly, in int32.

    Args:
        x: ``[M, K]``, sorted by group: floats, or with `x_scale` int8 or packed int4 codes.
        weight: ``[G, N, K]``. The transposed view of a ``[G, K, N]`` tensor is read in place.
        group_list: ``[G]``, where each group ends. Rows after the last group give zeros.
        bias: ``[G, N]``: floats, or int32 to add to exact sums before they are scaled.
        x_scale: ``[M]``, the dequant scale of each row of codes.
        activation: "relu", "relu2" (its square), "gelu", "gelu_tanh", "silu" or "fast_gelu"
            (``z * sigmoid(1.702 * z)``).
        out_dtype: by default that of `x`, or fp32 for codes. int8 rounds and saturates. int32
            takes codes without `x_scale`, and gives their exact sums plus an int32 bias, before
            the weight's scale: what `swiglu_quant` can dequantize.
        round_weight: as for `linear`.
        main_grad: fp32 ``[G, N, K]``. The backward pass adds a float weight's gradient to it,
            unrounded, instead of handing it to autograd.
    """
    if x.dtype != torch.uint8:
        check_width(x, weight)
    if out_dtype == torch.int32:
        coded = x.dtype in (torch.int8, torch.uint8) and x_scale is None and sums_exactly(weight)
        if not coded or activation or (bias is not None and bias.dtype != torch.int32):
            raise ValueError(
                "out_dtype: int32 needs codes and int8 weights whose sums are exact, and takes no "
                "x_scale, activation or float bias"
            )
        x_scale = x.new_ones(x.shape[:1], dtype=torch.float32)
    if round_weight and x_scale is not None:
        raise ValueError("round_weight: expected only with a float x")
    if maps_input(weight):
        if x_scale is not None or round_weight or main_grad is not None:
            raise ValueError(
                "weight: an ordered or static one takes no x_scale, round_weight or main_grad"
            )
        return _mapped_linear(x, weight, group_list, bias, activation, out_dtype or x.dtype)
    rounding = rounding_of(x, weight, round_weight)
    if x_scale is None and rounds_apart(weight, x.device):
        (x, weight), out_dtype = round_apart(x, weight), out_dtype or x.dtype
    arguments = _Arguments(x, weight, group_list, bias, x_scale, activation, out_dtype, rounding)
    if main_grad is None:
        return _op(arguments)

    if isinstance(weight, QuantWeight) or activation is not None:
        raise ValueError("main_grad: expected only with a float weight and no activation")
    check("main_grad", main_grad, weight.shape, (torch.float32,), x.device)
    y = _op(arguments._replace(weight=weight.detach()))
    return divert_weight_gradient(
        y, x, weight, group_list, lambda x, dy, ends: add_grouped_outer_(main_grad, dy, x, ends)
    )


def _mapped_linear(
    x: Tensor,
    weight: Weight,
    ends: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """Each part of a matrix becomes a group, with a copy of the row that is mapped for it."""
    weight, tensors = split_map(weight)
    assert isinstance(weight, QuantWeight)
    check_rows("x", x)
    (rows, k), (count, n, _) = (
        check_rank("x", x, "M", "K"),
        check_rank("weight", weight.codes, "G", "N", "K"),
    )
    check("group_list", ends, (count,), INDICES, x.device)
    check("bias", bias, (count, n), FLOATS, x.device)
    parts = check_map("weight", tensors, (count,), k, x.device, most=2 - n % 2)
    if can_read(ends):
        group_slices(ends, rows)
    else:  # as the GPU's kernels answer a bad list
        x = x.where((pad(ends, (1, 0)) <= pad(ends, (0, 1), value=rows)).all(), torch.nan)

    groups = torch.searchsorted(ends.long(), torch.arange(rows, device=x.device), right=True)
    groups = (groups[:, None] * parts + torch.arange(parts, device=x.device)).flatten()
    count *= parts
    x = mapped(x.repeat_interleave(parts, 0), tensors, groups.clamp(max=count - 1))
    x, ends, places = sort_by_expert(x, groups[:, None], count)
    bias = None if bias is None else bias.reshape(count, -1)
    y = grouped_linear(
        x, restacked(weight, count), ends, bias, activation=activation, out_dtype=dtype
    )
    return y[places.view(-1, parts)].flatten(1)


class _Arguments(NamedTuple):
    x: Tensor
    weight: Weight
    group_list: Tensor
    bias: Tensor | None
    x_scale: Tensor | None
    activation: str | None
    out_dtype: torch.dtype | None
    rounding: torch.dtype

    @property
    def exact(self) -> bool:
        return self.x_scale is not None and sums_exactly(self.weight)


def _outputs(a: _Arguments) -> Tensor:
    m, device = check_rank("x", a.x, "M", "K")[0], a.x.device
    check_rank("weight", codes_of(a.weight), "G", "N", "K")
    groups, n, k = a.weight.shape
    check_weight("weight", a.weight, (groups, n), device, any_packing=True)
    check("group_list", a.group_list, (groups,), INDICES, device)
    check("bias", a.bias, (groups, n), (*FLOATS, torch.int32) if a.exact else FLOATS, device)
    check_choice("activation", a.activation, ACTIVATIONS)
    if a.x_scale is None:
        check("x (without x_scale)", a.x, (m, k), FLOATS, device)
    else:
        width = (k + 1) // 2 if a.x.dtype == torch.uint8 else k
        check("x (with x_scale)", a.x, (m, width), (torch.int8, torch.uint8), device)
        check("x_scale", a.x_scale, (m,), FLOATS, device)
        _check_takes_codes(a.weight)
    dtype = a.out_dtype or (a.x.dtype if a.x_scale is None else torch.float32)
    check_dtype("out_dtype", dtype, (*FLOATS, torch.int8, *([torch.int32] if a.exact else [])))
    return new_result(a.x, (m, n), dtype)


def _check_takes_codes(weight: Weight) -> None:
    if not (
        isinstance(weight, QuantWeight)
        and weight.scheme.coding.integer
        and weight.scheme.group_size % BLOCK == 0
        and packing_of(weight.codes, weight.in_features) != "words along N"
    ):
        raise ValueError(
            f"weight: int8 x needs integer weights packed along K, per channel or in groups of a "
            f"multiple of {BLOCK}, "
            f"got {weight.scheme if isinstance(weight, QuantWeight) else weight.dtype}"
        )


def _definition(a: _Arguments) -> Tensor:
    (_, n, k), matrices = a.weight.shape, unstack(a.weight)
    x = unpack_int4(a.x, k) if a.x.dtype == torch.uint8 else a.x
    raw = a.out_dtype == torch.int32
    y = x.new_zeros((len(x), n), dtype=torch.int32 if raw else torch.float32)
    for g, rows in enumerate(group_slices(a.group_list, len(x))):
        if rows.start == rows.stop:
            continue
        matrix, bias = matrices[g], None if a.bias is None else a.bias[g]
        if a.x_scale is None:
            part = project(x[rows], matrix, a.rounding)
        elif a.exact and isinstance(matrix, QuantWeight):
            sums = x[rows].double() @ matrix.codes.double().T
            if bias is not None and bias.dtype == torch.int32:
                sums, bias = sums + bias, None
            part = sums.long() if raw else sums.float() * matrix.scale.T * a.x_scale[rows, None]
        else:
            part = x[rows].float() @ as_float(matrix).T * a.x_scale[rows, None]
        y[rows] = FUNCTIONS[a.activation](part if bias is None else part + bias)
    return saturate_int8(y) if a.out_dtype == torch.int8 else y


def _kernel(out: Tensor, a: _Arguments) -> None:
    ops.linear(out, a.x, a.weight, a.bias, a.group_list, a.x_scale, a.rounding, a.activation)


def _probe(a: _Arguments) -> _Arguments:
    groups, (n, k) = a.weight.shape[0], (small(size, a.weight) for size in a.weight.shape[1:])
    rows = groups * rows_like(len(a.x), groups)
    return a._replace(
        x=like(a.x, rows, (k + 1) // 2 if a.x.dtype == torch.uint8 else k),
        weight=weight_like(a.weight, groups, n, k),
        group_list=ends_like(a.group_list, rows),
        bias=like(a.bias, groups, n),
        x_scale=like(a.x_scale, rows),
    )


def _gradient(grad: Tensor, wanted: Collection[str], a: _Arguments) -> Gradients:
    ends, found = a.group_list, {}
    if a.activation is not None:
        before = _op(a._replace(activation=None, out_dtype=torch.float32))
        (grad,) = torch.func.vjp(FUNCTIONS[a.activation], before)[1](grad.float())
    if "x" in wanted:
        found["x"] = sliced_linear(grad, a.weight, ends, transposed=True, rounding=a.rounding)
    if "bias" in wanted:
        ones = grad.new_ones(len(grad), 1)
        found["bias"] = grouped_outer(ones, grad, ends, out_dtype=torch.float32)
    if "weight" in wanted and isinstance(a.weight, Tensor):
        found["weight"] = grouped_outer(grad, a.x, ends, out_dtype=a.weight.dtype)
    return found


_op = define_op(
    "grouped_linear",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    probe=_probe,
    gradient=_gradient,
)
