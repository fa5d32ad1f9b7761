"""Quantizing activations, after SwiGLU or on their own."""

from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_choice, check_rows, check_tensor
from qmoe.functional import ROUNDINGS, SwiGLUClamp, check_form, quantize_fused, swiglu_fused
from qmoe.npu._common import axis_of, check_integers, check_reals, ends_of, is_any, renaming
from qmoe.npu._dtypes import DType, dtype_named, float4_e2m1fn_x2, hifloat8
from qmoe.npu._floats import E2M1, FP4, FP8, LARGEST, encode, quantize_dynamic, quantize_mx

_INTEGERS = (torch.int8, torch.quint4x2)
_ROUND_MODES = tuple(ROUNDINGS)


def _dst_type(given: DType | None, allowed: tuple[DType, ...], width: int, unit: int = 2) -> DType:
    """The type of the codes, where `unit` is how many of 4 bits are stored together."""
    dtype = dtype_named("dst_type", given, allowed) or torch.int8
    if dtype in (torch.quint4x2, *FP4) and width % unit:
        kind = "fp4" if dtype in FP4 else "int4"
        raise ValueError(
            f"dst_type: {kind} needs a width that is a multiple of {unit}, got {width}"
        )
    return dtype


def _only(name: str, value: object, allowed: tuple[object, ...], where: str = "") -> None:
    """Refuse a mode that has no definition, or none that is implemented here."""
    if value not in allowed:
        expected = " or ".join(map(repr, allowed))
        raise ValueError(f"{name}: {value!r} is not supported{where}; expected {expected}")


def _check_optional(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(name, tensor)


def _quantize(
    dtype: DType,
    *tensors: Any,
    scaling: str,
    largest: float = 0.0,
    round_mode: str = "rint",
    **form: Any,
) -> tuple[Tensor, Tensor]:
    """`quantize_fused`, to the float types as well."""
    if dtype in _INTEGERS:
        bits = 8 if dtype == torch.int8 else 4
        return quantize_fused(*tensors, scaling=scaling, bits=bits, **form)
    with torch.no_grad():
        t = swiglu_fused(*tensors, scaling=scaling, bits=32, **form)
    if scaling.startswith("dynamic"):
        invert = scaling == "dynamic_multiplier"
        return quantize_dynamic(t, dtype, largest=largest, round_mode=round_mode, invert=invert)
    finite = t.isfinite().all(-1)
    codes = encode(torch.where(finite[..., None], t, 0), dtype, round_mode)
    return codes, torch.ones_like(t[..., 0]).masked_fill(~finite, torch.nan)


def _signed(codes: Tensor, dtype: DType, words: torch.dtype) -> Tensor:
    """qmoe's packed int4 in two's complement. Other codes stay as they are."""
    return (codes ^ 0x88).view(words) if dtype == torch.quint4x2 else codes


def _per_group(values: Tensor | None, ends: Tensor | None, width: int) -> Tensor | None:
    """As ``[G, width]``: one value for all, one per group, or without groups one per channel."""
    groups = 1 if ends is None else len(ends)
    if values is None:
        return None
    if values.numel() == 1 or is_any(values.shape, (groups,), (groups, 1)):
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
    dst_type: DType | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize ``swiglu(x) * smooth_scales[g]``. The gate is on the right unless `activate_left`.

    Args:
        smooth_scales, offsets: ``[G, H]`` or ``[G]``. Dynamic quantization ignores `offsets`.
        quant_mode: 0 is static, ``round(t + offsets[g])``, and 1 is dynamic.
        dst_type: int8, `int4` for two signed nibbles in each int8, or any float type that
            `npu_dequant_swiglu_quant` takes.

    Returns:
        The codes, and each row's **multiplier** ``largest code / amax``, or zeros if static.
        A matmul's `per_token_scale` is its reciprocal.
    """
    check_tensor("x", x)
    _check_optional(smooth_scales=smooth_scales, offsets=offsets)
    check_choice("quant_mode", quant_mode, (0, 1))
    check_choice("group_list_type", group_list_type, (0, 1))
    width = check_rows("x", x)[-1] // 2
    dtype = _dst_type(dst_type, (*_INTEGERS, *FP8, hifloat8, *FP4), width)
    ends = None if group_index is None else ends_of("group_index", group_index, group_list_type, x)
    with renaming(group_list="group_index"):
        codes, scale = _quantize(
            dtype,
            x,
            _per_group(smooth_scales, ends, width),
            None if quant_mode else _per_group(offsets, ends, width),
            ends,
            gate="first" if activate_left else "second",
            scaling="dynamic_multiplier" if quant_mode else "static",
        )
    return _signed(codes, dtype, torch.int8), scale if quant_mode else scale - 1  # NaN stays NaN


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
    dst_type: DType | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Dequantize int32 sums, apply SwiGLU, and quantize. A float `x` skips the first step.

    Args:
        weight_scale, activation_scale: ``[G, 2H]`` and ``[M, 1]``.
        bias: ``[2H]`` or ``[G, 2H]``. int32 is added before the scales, a float after them.
        quant_scale, quant_offset: ``[G, H]``. Dynamic mode multiplies by the first; static mode
            gives ``round(h / quant_scale + quant_offset)``.
        group_index: counts.
        swiglu_mode: 0 is plain. 1 and 2 are the clamped form; 1 has the gate in the even columns.
        dst_type: int8, either fp8, `hifloat8` in uint8, or either fp4 with two in each uint8.
        round_mode: for fp4, 0 to 4 are to even, half away from zero, down, up, and towards zero.
            HiFloat8 always rounds as 1 does, and the other types as 0.
        activate_dim: only the last.

    Returns:
        The codes, and each row's **dequant scale** ``amax / largest code``, or zeros if static.
    """
    check_tensor("x", x)
    _check_optional(weight_scale=weight_scale, activation_scale=activation_scale, bias=bias)
    _check_optional(quant_scale=quant_scale, quant_offset=quant_offset)
    check_choice("quant_mode", quant_mode, (0, 1))
    check_choice("swiglu_mode", swiglu_mode, (0, 1, 2))
    check_integers(round_mode=round_mode or 0)
    if swiglu_mode:
        check_reals(clamp_limit=clamp_limit, glu_alpha=glu_alpha, glu_bias=glu_bias)
    _only("activate_dim", activate_dim, (None, -1, x.ndim - 1))
    *rows, both = check_rows("x", x, (*FLOATS, torch.int32))
    dtype = _dst_type(dst_type, (torch.int8, *FP8, hifloat8, *FP4), both // 2)
    modes = (0, 1, 2, 3, 4) if dtype in FP4 else (1,) if dtype == hifloat8 else (0,)
    _only("round_mode", round_mode, (None, *modes), " with this dst_type")
    if isinstance(group_index, Tensor) and group_index.ndim == 2:
        raise ValueError("group_index: two dimensions are not supported; expected counts [G]")
    ends = None if group_index is None else ends_of("group_index", group_index, 1, x)
    if x.dtype != torch.int32:
        weight_scale = activation_scale = bias = None
    if activation_scale is not None and activation_scale.shape == (*rows, 1):
        activation_scale = activation_scale[..., 0]
    if bias is not None and is_any(bias.shape, (both,), (1, both)):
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
        codes, scale = _quantize(
            dtype,
            x,
            _per_group(quant_scale, ends, both // 2),
            None if quant_mode else _per_group(quant_offset, ends, both // 2),
            ends,
            _per_group(weight_scale, ends, both),
            bias,
            activation_scale,
            gate=gate,
            scaling="dynamic" if quant_mode else "static_divisor",
            round_mode=_ROUND_MODES[round_mode or 0],
            clamp=clamp,
        )
    return codes, scale if quant_mode else scale - 1


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DType | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantize ``input * smooth_scales[g]``; return codes and dequant scales ``amax / largest``.

    Args:
        input: ``[..., M, K]``.
        smooth_scales: ``[K]``, or ``[G, K]`` with the ends in `group_index`. For "perchannel" it
            is ``[M]``.
        dst_type: int8, `int4` for eight signed nibbles in each int32, either fp8, or `hifloat8` in
            uint8.
        quant_mode: "pertoken" gives scales ``[..., M]``, "perchannel" ``[..., K]``, and
            "pertensor" ``[1]``.
        dst_type_max: for HiFloat8, the code that `amax` gets in the place of the largest.
    """
    check_tensor("input", input)
    _check_optional(smooth_scales=smooth_scales)
    check_choice("quant_mode", quant_mode, ("pertoken", "perchannel", "pertensor"))
    check_reals(dst_type_max=dst_type_max)
    width = check_rows("input", input)[-1]
    dtype = _dst_type(dst_type, (*_INTEGERS, *FP8, hifloat8), width, 8)
    if dtype != hifloat8:
        _only("dst_type_max", dst_type_max, (0,), " unless dst_type is hifloat8")
    elif not 0 <= dst_type_max <= LARGEST[hifloat8]:
        raise ValueError(f"dst_type_max: expected the range [0, 32768], got {dst_type_max}")
    if quant_mode != "pertoken":
        if group_index is not None:
            raise ValueError(f"group_index: is not supported with quant_mode={quant_mode!r}")
        return _quantize_across_rows(input, smooth_scales, dtype, quant_mode, dst_type_max)
    ends = None if group_index is None else ends_of("group_index", group_index, 0, input)
    tensors = input, _per_group(smooth_scales, ends, width), None, ends
    with renaming(group_list="group_index"):
        codes, scale = _quantize(
            dtype, *tensors, gate="none", scaling="dynamic", largest=dst_type_max
        )
    return _signed(codes, dtype, torch.int32), scale


def _quantize_across_rows(
    x: Tensor, smooth: Tensor | None, dtype: DType, mode: str, largest: float
) -> tuple[Tensor, Tensor]:
    by_channel = mode == "perchannel"
    if x.ndim < 2 or not (x.shape[-2] if by_channel else x.numel()):
        raise ValueError(
            f"input: expected shape [..., M, K] with a row to take {mode} scales from, "
            f"got {list(x.shape)}"
        )
    if smooth is not None:
        check("smooth_scales", smooth, (x.shape[-2 if by_channel else -1],), FLOATS, x.device)
        x = x.float() * (smooth[:, None] if by_channel else smooth)
    dim = -2 if by_channel else tuple(range(x.ndim))
    codes, scale = quantize_dynamic(x, dtype, dim=dim, largest=largest)
    codes = codes.contiguous().view(torch.int32 if dtype == torch.quint4x2 else codes.dtype)
    return codes, scale.contiguous() if by_channel else scale[None]


def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DType = float4_e2m1fn_x2,
    block_size: int = 32,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Quantize each block along `axis` with a power of two as its scale.

    Args:
        round_mode: "rint" takes ties to even. fp4 also has "round", which takes them away from
            zero, and "floor".
        dst_type: either fp8, or either fp4 with two neighbours of the last dimension in each uint8.
        scale_alg: 0 is OCP's rule, under which a block's largest value may saturate. 1 for fp8, and
            2 for E2M1, take the least scale under which it does not.
        dst_type_max: from 6 to 12, what `scale_alg` 2 takes for E2M1's largest value.
        max_low_bound: for `scale_alg` 1, a floor under the largest value of a nonzero block.

    Returns:
        The codes, and uint8 scales in which `b` means ``2 ** (b - 127)``. They come in pairs of
        neighbouring blocks: ``[..., K, ...]`` gives ``[..., ceil(K / block_size / 2), ..., 2]``.
    """
    axis = axis_of("axis", axis, "input", input)
    check_integers(block_size=block_size)
    check_reals(dst_type_max=dst_type_max, max_low_bound=max_low_bound)
    dtype = _dst_type(E2M1 if dst_type is None else dst_type, (*FP4, *FP8), input.shape[-1])
    algorithms = (0, 1) if dtype in FP8 else (0, 2) if dtype == E2M1 else (0,)
    _only("scale_alg", scale_alg or 0, algorithms, " with this dst_type")
    modes = ("rint",) if dtype in FP8 else ("rint", "round", "floor")
    _only("round_mode", round_mode, modes, " with this dst_type")
    if scale_alg != 2:
        _only("dst_type_max", dst_type_max, (0,), " unless scale_alg is 2")
    elif dst_type_max and not 6 <= dst_type_max <= 12:
        raise ValueError(f"dst_type_max: expected 0 or the range [6, 12], got {dst_type_max}")
    if scale_alg != 1:
        _only("max_low_bound", max_low_bound, (0,), " unless scale_alg is 1")
    elif not 0 <= max_low_bound <= torch.finfo(torch.float32).max:
        raise ValueError(f"max_low_bound: expected a finite value, 0 or more, got {max_low_bound}")
    with renaming(x="input"):
        return quantize_mx(
            input,
            dtype,
            axis=axis,
            block_size=block_size,
            round_mode=round_mode,
            fit_under=(dst_type_max or LARGEST[dtype]) if scale_alg else None,
            least_amax=max_low_bound,
        )
