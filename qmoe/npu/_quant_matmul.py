"""The matmuls with quantized weights."""

import math

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_choice, check_dtype, check_rank, check_rows
from qmoe.formats import QuantWeight, map_tensors, out_features
from qmoe.functional import ascend
from qmoe.npu._common import GroupList, batch_of, ends_of, renaming
from qmoe.npu._dtypes import DType, dtype_named
from qmoe.npu._operands import Operand, operand
from qmoe.npu._product import multiply


def npu_quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    output_dtype: torch.dtype | int | None = None,
    act_type: int = 0,
) -> Tensor:
    """``act((x @ weight[g] + bias[g]) * scale[g] * per_token_scale[m])``, summed exactly.

    Args:
        x, weight: int8 ``[M, K]`` and ``[G, K, N]``.
        scale: ``[G, N]``, floats or the words of `npu_trans_quant_param`.
        offset: reserved; it must be None.
        bias: ``[G, N]``: int32, or floats to add after both scales.
        output_dtype: by default bf16 for a bf16 scale, and fp16 otherwise.
        act_type: 0 none, 1 ReLU, 2 tanh GELU, 3 erf GELU, 4 fast GELU, 5 SiLU.
    """
    return _quant_gmm(
        x,
        weight,
        scale,
        offset,
        per_token_scale,
        bias,
        ends_of("group_list", group_list, 0, x),
        output_dtype,
        act_type,
    )


def npu_quant_gmm_v2(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    per_token_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    output_dtype: torch.dtype | int | None = None,
    act_type: int = 0,
) -> Tensor:
    """`npu_quant_gmm` with counts in `group_list`."""
    return _quant_gmm(
        x,
        weight,
        scale,
        offset,
        per_token_scale,
        bias,
        ends_of("group_list", group_list, 1, x),
        output_dtype,
        act_type,
    )


def _quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    x_scale: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    output_dtype: DType | None,
    act_type: int,
) -> Tensor:
    if offset is not None:
        raise ValueError("offset: expected None, since Ascend reserves it and gives it no meaning")
    m, (groups, k, n) = check_rank("x", x, "M", "K")[0], check_rank("weight", weight, "G", "K", "N")
    check("x", x, (m, k), (torch.int8,), x.device)
    check_dtype("weight", weight.dtype, (torch.int8,))
    check("scale", scale, (groups, n), (*FLOATS, torch.int64), x.device)
    usual = torch.bfloat16 if scale.dtype == torch.bfloat16 else torch.float16
    dtype = dtype_named("output_dtype", output_dtype, (*FLOATS, torch.int8)) or usual
    assert isinstance(dtype, torch.dtype)
    with renaming(x_scale="per_token_scale", out_dtype="output_dtype"):
        check("x_scale", x_scale, (m,), FLOATS, x.device)
        rows, stack = Operand(x, torch.int8, x_scale), Operand(weight, torch.int8, scale)
        return multiply(rows, stack, ends, bias, dtype, act_type=act_type)


def npu_weight_quant_gmm(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    *,
    antiquant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    act_type: int = 0,
) -> Tensor:
    """``x @ W[g] + bias[g]``, with ``W = (weight + offset) * scale`` rounded to the dtype of `x`.

    Args:
        weight: int8 ``[G, K, N]``, or int4 from `npu_convert_weight_to_int4pack`.
        antiquant_scale, antiquant_offset: ``[G, N]``, or ``[G, K / group, N]``.
        act_type: must be 0.
    """
    return _weight_quant_gmm(
        x,
        weight,
        antiquant_scale,
        antiquant_offset,
        bias,
        ends_of("group_list", group_list, 0, x),
        act_type,
    )


def npu_weight_quant_gmm_v2(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    *,
    antiquant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    group_list: GroupList = None,
    act_type: int = 0,
) -> Tensor:
    """`npu_weight_quant_gmm` with counts in `group_list`."""
    return _weight_quant_gmm(
        x,
        weight,
        antiquant_scale,
        antiquant_offset,
        bias,
        ends_of("group_list", group_list, 1, x),
        act_type,
    )


def _outputs_first(weight: Tensor, k: int) -> Tensor:
    """``[..., K, N]`` as ``[..., N, K]``. Words may be packed along either."""
    if weight.shape[-2] != k and not (weight.element_size() == 4 and 8 * weight.shape[-2] == k):
        raise ValueError(
            f"weight: expected shape [..., {k}, N] to match x, got {list(weight.shape)}"
        )
    return weight.mT


def _weight_quant_gmm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    ends: Tensor,
    act_type: int,
) -> Tensor:
    check_choice("act_type", act_type, (0,))
    k, groups = check_rows("x", x)[-1], check_rank("weight", weight, "G", "K", "N")[0]
    check_dtype("weight", weight.dtype, (torch.int8, torch.int32))
    n, runs = out_features(_outputs_first(weight, k), k), scale.shape[1] if scale.ndim == 3 else 1
    if runs == 0 or k % runs:
        raise ValueError(f"antiquant_scale: expected groups that divide K = {k}, got {runs}")
    shape = (groups, runs, n) if scale.ndim == 3 else (groups, n)
    check("antiquant_scale", scale, shape, FLOATS, x.device)
    check("antiquant_offset", offset, shape, FLOATS, x.device)

    stack = operand("weight", weight, scale=scale, offset=offset)
    return multiply(Operand(x, x.dtype), stack, ends, bias, x.dtype)


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: torch.dtype | int | None = None,
) -> Tensor:
    """``x @ W + bias``, with ``W = (weight + offset) * scale`` rounded to the dtype of `x`.

    Args:
        weight: ``[..., K, N]``: int8, float8_e4m3fn, or bytes with ``weight_dtype=hifloat8``; or
            packed along either dimension, int4 in int32 or MX fp4 in float32.
        antiquant_scale, antiquant_offset: ``[1]``, ``[N]``, ``[1, N]`` or ``[ceil(K / group), N]``.
        quant_scale, quant_offset: make the result int8, ``round(y * quant_scale + quant_offset)``.
        inner_precise: 0 or 1, which changes nothing here.
    """
    check_choice("inner_precise", inner_precise, (0, 1))
    weight_dtype = dtype_named("weight_dtype", weight_dtype, list(ascend.STORAGE))
    hifloat8 = weight_dtype == ascend.HIFLOAT8
    if weight_dtype is not None and not hifloat8:
        check_dtype("weight", weight.dtype, (ascend.STORAGE[weight_dtype],))
    if weight.ndim < 2 or (weight.ndim > 2 and x.ndim < 2):
        raise ValueError(
            f"weight: expected shape [K, N], or [..., K, N] with an x of [..., M, K], "
            f"got {list(weight.shape)}"
        )
    k = check_rows("x", x)[-1]
    scheme = ascend.coding_of(weight.dtype, hifloat8, antiquant_group_size)
    matrix = ascend.as_quant_weight(
        _outputs_first(weight, k), antiquant_scale, antiquant_offset, scheme, k, transposed=True
    )
    # Not `matrix.shape`, here or below: torch 2.10 cannot trace a property of a tuple made here.
    bias = ascend.per_output("bias", bias, out_features(matrix.codes, k))
    dtype = None if quant_scale is None else torch.float32
    if weight.ndim == 2:
        y = functional.linear(x, matrix, bias, out_dtype=dtype, round_weight=True)
    else:
        y = _batched(x, matrix, bias, dtype)
    return ascend.requantize(y, quant_scale, quant_offset)


def _batched(
    x: Tensor, weight: QuantWeight, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """A batch of products is a grouped one whose groups are all of a size."""
    batch = batch_of(x, weight.codes)
    count, m, n = math.prod(batch), x.shape[-2], out_features(weight.codes, weight.in_features)

    def stacked(t: Tensor) -> Tensor:
        return t.expand(*batch, *t.shape[-2:]).reshape(count, *t.shape[-2:])

    stack = map_tensors(weight, stacked)
    ends = torch.arange(1, count + 1, device=x.device) * m
    bias = None if bias is None else bias.expand(count, n)
    y = functional.grouped_linear(
        stacked(x).flatten(0, 1), stack, ends, bias, out_dtype=dtype, round_weight=True
    )
    return y.view(*batch, m, n)
