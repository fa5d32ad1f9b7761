"""The grouped product that all of Ascend's matmuls come down to."""

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_choice, check_dtype, check_rank, check_rows
from qmoe.formats import FP8_BLOCK
from qmoe.functional import ACTIVATION_FUNCTIONS, ascend, saturate_int8
from qmoe.kernels import ACTIVATIONS, sums_exactly
from qmoe.npu._common import is_any, renaming
from qmoe.npu._operands import (
    INT4,
    Operand,
    as_weight,
    decoded,
    is_mx,
    outputs,
    row_scales,
    weight_scales,
    width,
)

OUTPUTS = (*FLOATS, torch.int8, torch.int32)


def multiply(
    x: Operand,
    weight: Operand,
    ends: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    *,
    act_type: int = 0,
    bias_first: bool = False,
    assist: Tensor | None = None,
    shift: Tensor | None = None,
    blocks: tuple[int, int] = (0, 0),
) -> Tensor:
    """``act(x @ weight[g] + bias[g])`` for ``[M, K]`` and ``[G, K, N]``, each with its scales.

    Args:
        bias: ``[G, N]``. It is added before the scales if it is int32 or `bias_first`.
        dtype: int32 gives the sums before any scale.
        assist: ``[G, N]``, for int8 codes times int4 weights. Ascend splits each code into two
            signed nibbles, which takes 8 off it, and the caller's ``8 * W.sum(K)`` makes up for it.
        shift: ``[G, N]``, added last to an int8 result, in the place of a packed scale's offset.
        blocks: how many outputs and channels share a scale, or 0 to tell from the shapes.
    """
    check_choice("act_type", act_type, (0, 1, 2, 3, 4, 5))
    m, device = check_rank("x", x.data, "M", "K")[0], x.data.device
    check_rows("x", x.data, (x.data.dtype,))
    if weight.data.ndim == 5:
        raise ValueError("weight: the five dimensions of NZ are not supported; give [G, K, N]")
    groups, k = check_rank("weight", weight.data, "G", "K", "N")[0], width(x)
    n = outputs(weight, k)
    check("bias", bias, (groups, n), (*FLOATS, torch.int32), device)
    check("assist", assist, (groups, n), FLOATS, device)
    if (assist is not None) != is_a8w4(x, weight):
        raise ValueError(
            "assist: expected 8 times the sum of the scaled weight along K if int8 codes meet int4 "
            "weights, and otherwise None"
        )
    if dtype == torch.int32:
        return _sums(x, weight, ends, bias, act_type)
    check_dtype("out_dtype", dtype, OUTPUTS)

    shift = _packed_offsets(weight, n) if shift is None and dtype == torch.int8 else shift
    last = dtype if shift is None else torch.float32
    scales, activation = row_scales(x, blocks[1]), ACTIVATIONS[act_type]
    per_token = scales is None or scales.ndim == 1
    if not (per_token or is_mx(x)):  # the two sides have the same runs of channels
        blocks = blocks[0], blocks[1] or FP8_BLOCK
    stack = as_weight(weight, k, blocks)
    if bias is not None:
        integers = x.element in (torch.int8, INT4)
        check_dtype("bias", bias.dtype, (*FLOATS, torch.int32) if integers else FLOATS)
        bias_first = bias_first or bias.dtype == torch.int32

    if x.element in FLOATS:
        if scales is not None:
            raise ValueError("x_scale: not supported with a float x")
        rounds = weight.element not in FLOATS
        y = functional.grouped_linear(
            x.data, stack, ends, bias, activation=activation, out_dtype=last, round_weight=rounds
        )
    elif weight.element in FLOATS:
        raise ValueError("weight: floats are not supported with a quantized x")
    elif x.element == torch.int8 and sums_exactly(stack) and per_token:
        x_scale = x.data.new_ones(m, dtype=torch.float32) if scales is None else scales
        y = functional.grouped_linear(
            x.data, stack, ends, bias, x_scale=x_scale, activation=activation, out_dtype=last
        )
    elif assist is None and (bias is None or not bias_first):
        values = decoded(x.data, x.element)
        if scales is not None:
            values = values * (scales[:, None] if per_token else scales)
        y = functional.grouped_linear(
            values, stack, ends, bias, activation=activation, out_dtype=last
        )
    else:  # something comes before the scales of the rows
        values = decoded(x.data, x.element) - (0 if assist is None else 8)
        if bias is not None:
            channels = weight_scales(weight, k, blocks)[0]
            if assist is not None or channels.shape[2] > 1 or is_mx(weight) or not per_token:
                raise ValueError("bias: not supported with these codes and scales")
            assist = bias * channels[..., 0].float()
        elif not per_token:
            raise ValueError("x_scale: groups along K are not supported with int4 weights")
        y = functional.grouped_linear(values, stack, ends, assist)
        if scales is not None:
            y = y * scales.where(torch.arange(m, device=device) < ends[-1], 0)[:, None]
        y = ACTIVATION_FUNCTIONS[activation](y)
        y = saturate_int8(y) if last == torch.int8 else y.to(last)
    return y if shift is None else saturate_int8(y + per_row(shift, ends, m))


def _packed_offsets(weight: Operand, n: int) -> Tensor | None:
    words, groups = weight.scale, len(weight.data)
    if words is None or words.dtype != torch.int64:
        return None
    if not is_any(words.numel(), groups, groups * n):
        raise ValueError("out_dtype: int8 is not supported with packed scales for groups along K")
    return ascend.unpack_scales(words)[1].reshape(groups, -1)


def sum_by_group(
    x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """``[M, K]`` times ``[K, N]`` as ``[G, M, N]``, where each group is a run of K."""
    k, n = check_rank("x", x, "M", "K")[1], check_rank("weight", weight, "K", "N")[1]
    check("weight", weight, (k, n), FLOATS, x.device)
    with renaming(a="x"):
        return functional.grouped_outer(x.T, weight, ends, out_dtype=dtype)


def is_a8w4(x: Operand, weight: Operand) -> bool:
    return x.element == torch.int8 and weight.element == INT4


def _sums(x: Operand, weight: Operand, ends: Tensor, bias: Tensor | None, act_type: int) -> Tensor:
    for name, given in (("x_scale", x.scale), ("weight_scale", weight.scale)):
        if given is not None:
            raise ValueError(f"{name}: not supported with an int32 result")
    if act_type or x.element != torch.int8 or weight.element != torch.int8:
        raise ValueError(
            "out_dtype: int32 is not supported, except for int8 times int8 without an activation"
        )
    ones = x.data.new_ones(len(weight.data), dtype=torch.float32)
    stack = as_weight(weight._replace(scale=ones), width(x))
    return functional.grouped_linear(x.data, stack, ends, bias, out_dtype=torch.int32)


def per_row(table: Tensor, ends: Tensor, rows: int) -> Tensor:
    """Each row's entry of a ``[G, ...]`` table. Rows after the last group get zeros."""
    places = torch.arange(rows, device=table.device)
    groups = torch.bucketize(places, ends.long().contiguous(), right=True)
    return torch.cat([table, torch.zeros_like(table[:1])])[groups]
