"""Quantizing activations, after SwiGLU or on their own."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check_choice, check_rows
from qmoe.functional import SwiGLUClamp, check_form, quantize_fused
from qmoe.npu._common import ends_of, renaming


def _bits(dst_type: torch.dtype | None, width: int, multiple: int) -> int:
    check_choice("dst_type", dst_type, (None, torch.int8, torch.quint4x2))
    if dst_type == torch.quint4x2 and width % multiple:
        raise ValueError(
            f"dst_type: int4 needs a width that is a multiple of {multiple}, got {width}"
        )
    return 4 if dst_type == torch.quint4x2 else 8


def _signed(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """qmoe's packed nibbles in two's complement."""
    return (codes ^ 0x88).view(dtype) if codes.dtype == torch.uint8 else codes


def _per_group(values: Tensor | None, ends: Tensor | None, width: int) -> Tensor | None:
    """As ``[G, width]``: one value for all, one per group, or without groups one per channel."""
    groups = 1 if ends is None else len(ends)
    if values is None:
        return None
    if values.numel() == 1 or values.shape in ((groups,), (groups, 1)):
        return values.reshape(-1, 1).expand(groups, width)
    return values[None] if groups == 1 and values.ndim == 1 else values


def npu_swiglu_quant(
    x: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    group_list_type: int = 0,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize ``swiglu(x) * smooth_scales[g]``. The gate is on the right unless `activate_left`.

    Args:
        smooth_scales, offsets: ``[G, H]`` or ``[G]``. Dynamic quantization ignores `offsets`.
        quant_mode: 0 is static, ``round(t + offsets[g])``, and 1 is dynamic.
        dst_type: int8, or ``torch.quint4x2`` for two signed nibbles in each int8.

    Returns:
        The codes, and each row's **multiplier** ``127 / amax``, or zeros if static. A matmul's
        `per_token_scale` is its reciprocal.
    """
    check_choice("quant_mode", quant_mode, (0, 1))
    check_choice("group_list_type", group_list_type, (0, 1))
    width = check_rows("x", x)[-1] // 2
    ends = None if group_index is None else ends_of("group_index", group_index, group_list_type, x)
    with renaming(group_list="group_index"):
        codes, scale = quantize_fused(
            x,
            _per_group(smooth_scales, ends, width),
            None if quant_mode else _per_group(offsets, ends, width),
            ends,
            gate="first" if activate_left else "second",
            scaling="dynamic_multiplier" if quant_mode else "static",
            bits=_bits(dst_type, width, 2),
        )
    return _signed(codes, torch.int8), scale if quant_mode else scale - 1  # NaN stays NaN


def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: torch.dtype | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Dequantize int32 sums, apply SwiGLU, and quantize to int8. A float `x` skips the first step.

    Args:
        weight_scale, activation_scale: ``[G, 2H]`` and ``[M, 1]``.
        bias: ``[2H]`` or ``[G, 2H]``. int32 is added before the scales, a float after them.
        quant_scale, quant_offset: ``[G, H]``. Dynamic mode multiplies by the first; static mode
            gives ``round(h / quant_scale + quant_offset)``.
        group_index: counts.
        swiglu_mode: 0 is plain. 1 and 2 are the clamped form; 1 has the gate in the even columns.
        dst_type, round_mode, activate_dim: only their defaults: int8, to nearest, the last.

    Returns:
        The codes, and each row's **dequant scale** ``amax / 127``, or zeros if static.
    """
    check_choice("quant_mode", quant_mode, (0, 1))
    check_choice("swiglu_mode", swiglu_mode, (0, 1, 2))
    check_choice("dst_type", dst_type, (None, torch.int8))
    check_choice("round_mode", round_mode, (None, 0))
    check_choice("activate_dim", activate_dim, (None, -1, x.ndim - 1))
    *rows, both = check_rows("x", x, (*FLOATS, torch.int32))
    ends = None if group_index is None else ends_of("group_index", group_index, 1, x)
    if x.dtype != torch.int32:
        weight_scale = activation_scale = bias = None
    if activation_scale is not None and activation_scale.shape == (*rows, 1):
        activation_scale = activation_scale[..., 0]
    if bias is not None and bias.shape in ((both,), (1, both)):
        bias = bias.expand(1 if ends is None else len(ends), both)
    gate = "even" if swiglu_mode == 1 else "first" if activate_left else "second"
    clamp = SwiGLUClamp(clamp_limit, glu_alpha, glu_bias) if swiglu_mode else None

    with renaming(
        group_list="group_index",
        smooth_scales="quant_scale",
        offsets="quant_offset",
        x_scale="activation_scale",
        clamp="clamp_limit",
    ):
        check_form(gate, clamp)
        codes, scale = quantize_fused(
            x,
            _per_group(quant_scale, ends, both // 2),
            None if quant_mode else _per_group(quant_offset, ends, both // 2),
            ends,
            _per_group(weight_scale, ends, both),
            bias,
            activation_scale,
            gate=gate,
            scaling="dynamic" if quant_mode else "static_divisor",
            bits=8,
            clamp=clamp,
        )
    return codes, scale if quant_mode else scale - 1


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize each row of ``input * smooth_scales[g]``; return codes and dequant scales.

    Args:
        smooth_scales: ``[K]``, or ``[G, K]`` with the ends in `group_index`.
        dst_type: int8, or ``torch.quint4x2`` for eight signed nibbles in each int32.
    """
    width = check_rows("input", input)[-1]
    ends = None if group_index is None else ends_of("group_index", group_index, 0, input)
    smooth, bits = _per_group(smooth_scales, ends, width), _bits(dst_type, width, 8)
    with renaming(group_list="group_index"):
        codes, scale = quantize_fused(
            input, smooth, None, ends, gate="none", scaling="dynamic", bits=bits
        )
    return _signed(codes, torch.int32), scale
