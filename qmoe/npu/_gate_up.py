"""The first half of an expert in one call: grouped matmul, SwiGLU and quantization."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check_choice, check_tensor
from qmoe.npu._common import ends_of, renaming
from qmoe.npu._dtypes import dtype_named, hifloat8
from qmoe.npu._floats import E2M1, FP4, FP8, quantize_dynamic, quantize_mx
from qmoe.npu._grouped_matmul import by_groups, listed
from qmoe.npu._operands import is_mx, operand
from qmoe.npu._product import is_a8w4


def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize ``swiglu(x @ weight[g] * weight_scale[g] * x_scale[m])``, with the gate on the left.

    Args:
        x, weight: int8 ``[M, K]``, and ``[G, K, N]`` of int8 or of int4 packed in int32.
        group_list: ends.
        bias: only for int4 weights, which need it: 8 times the scaled weight's sum along K.
        offset: must be None.

    Returns:
        int8 codes ``[M, N / 2]``, their dequant scales ``[M]``, and an offset, which is a zero.
    """
    if offset is not None:
        raise ValueError("offset: not supported; expected None")
    with renaming(weight_assist_matrix="bias"):
        codes, scale = npu_grouped_matmul_swiglu_quant_v2(
            x,
            [weight],
            [weight_scale],
            x_scale,
            group_list,
            weight_assist_matrix=None if bias is None else [bias],
        )
    return codes, scale, scale.new_zeros(())


def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: torch.dtype | int | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: torch.dtype | int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: torch.dtype | int | None = None,
    weight_dtype: torch.dtype | int | None = None,
    weight_scale_dtype: torch.dtype | int | None = None,
    x_scale_dtype: torch.dtype | int | None = None,
) -> tuple[Tensor, Tensor]:
    """`npu_grouped_matmul_swiglu_quant` for any codes that `npu_grouped_matmul` takes.

    Args:
        weight, weight_scale: lists of one stack, or of a matrix for each group.
        smooth_scale: ``[G, N / 2]`` or ``[G]``, which multiplies the result of SwiGLU.
        weight_assist_matrix: the `bias` of the plain function.
        bias: must be None.
        dequant_mode: 0, 1 or 2 for scales per output, per group or MX, which their shapes tell.
        dequant_dtype: what the product is rounded to before SwiGLU. 0 is fp32.
        quant_mode: the result has a scale per row for 0, and MX scales for 2.
        quant_dtype: int8, which 0 and 1 mean too, an 8-bit float, or with MX scales fp4.
        group_list_type: `group_list` holds ends for 0, and counts for 1.
        tuning_config: changes nothing here.

    Returns:
        Codes ``[M, N / 2]``, and dequant scales ``[M]``, or for MX ``[M, ceil(N / 128), 2]``.
    """
    if bias is not None:
        raise ValueError("bias: not supported; expected None")
    if quant_mode not in (None, 0, 2):
        raise ValueError(f"quant_mode: {quant_mode} is not supported; expected 0 or 2")
    check_choice("dequant_mode", dequant_mode or 0, (0, 1, 2))
    check_choice("group_list_type", list_type := group_list_type or 0, (0, 1))
    inner = dtype_named("dequant_dtype", dequant_dtype or torch.float32, FLOATS)
    results = (*FP8, *FP4) if quant_mode else (torch.int8, *FP8, hifloat8)
    dtype = dtype_named("quant_dtype", quant_dtype or torch.int8, results)
    assert isinstance(inner, torch.dtype)
    assert dtype is not None
    if smooth_scale is not None and dtype != torch.int8:
        raise ValueError("smooth_scale: not supported, except with an int8 result")

    check_tensor("x_scale", x_scale)
    if smooth_scale is not None:
        check_tensor("smooth_scale", smooth_scale)
    count = len(listed("weight", weight))
    scales = listed("weight_scale", weight_scale, count)
    assists = listed("weight_assist_matrix", weight_assist_matrix, count)
    rows = operand("x", x, x_dtype, x_scale, x_scale_dtype)
    matrices = [
        (operand("weight", weight[i], weight_dtype, scales[i], weight_scale_dtype), assists[i])
        for i in range(count)
    ]
    if rows.element in FLOATS:
        raise ValueError(f"x: expected codes, got {x.dtype}")
    if dequant_mode == 2 and not (is_mx(rows) and is_mx(matrices[0][0])):
        raise ValueError("dequant_mode: 2 needs MX scales in x_scale and weight_scale")
    if weight_assist_matrix and not is_a8w4(rows, matrices[0][0]):
        raise ValueError("weight_assist_matrix: not supported, except for int8 times int4")

    with renaming(assist="weight_assist_matrix", smooth_scales="smooth_scale"):
        (both,) = by_groups(rows, matrices, group_list, list_type, inner)
        n, multiple = both.shape[1], 4 if dtype in FP4 else 2
        if n % multiple:
            raise ValueError(f"weight: expected an N that is a multiple of {multiple}, got {n}")
        if dtype == torch.int8:
            if smooth_scale is None:
                return functional.swiglu_quant(both)
            if smooth_scale.ndim == 1:
                smooth_scale = smooth_scale[:, None].expand(-1, n // 2)
            ends = ends_of("group_list", group_list, list_type, x)
            return functional.swiglu_quant(both, ends, smooth_scale)
    hidden = functional.swiglu(both.float())
    if not quant_mode:
        return quantize_dynamic(hidden, dtype)
    codes, exponents = quantize_mx(hidden, dtype)
    return codes.view(E2M1) if dtype == E2M1 else codes, exponents.view(torch.float8_e8m0fnu)
