"""Ascend's weight-only matmul, for `qmoe.npu` and for a LinearWeightQuant without a scheme."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check_choice, check_dtype
from qmoe.formats import QuantWeight, Scheme, layout, out_features
from qmoe.functional._ascend_dtypes import HIFLOAT8
from qmoe.functional._quantize import saturate_int8

# What `weight_dtype` may name, and the dtype of the tensor that then holds the codes.
STORAGE: dict[torch.dtype | int, torch.dtype] = {
    torch.int8: torch.int8,
    torch.float8_e4m3fn: torch.float8_e4m3fn,
    HIFLOAT8: torch.uint8,
    torch.int32: torch.int32,
    torch.quint4x2: torch.int32,
    torch.float32: torch.float32,
    torch.float4_e2m1fn_x2: torch.float32,
}
_PRESETS = {torch.int8: "w8a16", torch.int32: "w4a16", torch.float8_e4m3fn: "fp8"}


def coding_of(storage: torch.dtype, hifloat8: bool, group_size: int) -> Scheme:
    if hifloat8:
        check_dtype("weight (HiFloat8)", storage, (torch.uint8, torch.int8))
    elif storage not in (*_PRESETS, torch.float32):
        raise ValueError(
            "weight: expected int8, float8_e4m3fn, int4 packed in int32, fp4 packed in float32, "
            f"or bytes with weight_dtype=hifloat8, got {storage}"
        )
    if group_size < 0:
        raise ValueError(f"antiquant_group_size: expected 0 or a positive int, got {group_size}")
    if storage == torch.float32:
        check_choice("antiquant_group_size (with fp4)", group_size, (0, 32))
        return Scheme.parse("mxfp4")
    preset = "hif8" if hifloat8 else _PRESETS[storage]
    return Scheme.parse(
        f"{preset}-g{int(group_size)}-fp32" if group_size else f"{preset}-channel-fp32"
    )


def as_quant_weight(
    codes: Tensor, scale: Tensor, offset: Tensor | None, scheme: Scheme, k: int, transposed: bool
) -> QuantWeight:
    """Ascend's tensors in qmoe's layout, without copying the codes.

    Args:
        codes: ``[..., N, K]``, or words that are packed along either.
        transposed: whether two-dimensional scales are ``[groups, N]`` rather than ``[N, groups]``.
    """
    if codes.dtype == torch.float32 or scheme.weights == "hif8":
        codes = codes.view(torch.int32 if codes.dtype == torch.float32 else torch.uint8)
    if offset is not None and not scheme.coding.integer:
        raise ValueError(f"antiquant_offset: expected None with {scheme.weights} weights")
    if scale.dtype == torch.int64:
        scale = unpack_scales(scale)[0]
        offset = None if offset is None else offset.float()
    n, groups = out_features(codes, k), layout(scheme, k)[2]

    dtypes = (scheme.scale_dtype,) if scheme.coding.fixed_scales else FLOATS

    def spread(name: str, values: Tensor) -> Tensor:
        check_dtype(name, values.dtype, dtypes)
        full = (groups, n) if transposed else (n, groups)
        if values.shape == full:
            values = values.T if transposed else values
        elif values.numel() == 1 or (groups == 1 and values.shape == (n,)):
            values = values.reshape(-1, 1)
        else:
            raise ValueError(
                f"{name}: expected shape {list(full)}{f', [{n}]' * (groups == 1)} or [1] for an "
                f"antiquant_group_size of {scheme.group_size}, got {list(values.shape)}"
            )
        return values.expand(*codes.shape[:-2], n, groups)

    offset = None if offset is None else spread("antiquant_offset", offset)
    return QuantWeight(codes, spread("antiquant_scale", scale), offset, scheme, k)


def per_output(name: str, values: Tensor | None, n: int) -> Tensor | None:
    """Floats of shape ``[N]``, ``[1, N]`` or ``[1]``, as ``[N]``."""
    if values is None:
        return None
    check_dtype(name, values.dtype, FLOATS)
    if values.shape == (n,):
        return values
    if values.shape != (1, n) and values.numel() != 1:
        raise ValueError(f"{name}: expected shape [{n}], [1, {n}] or [1], got {list(values.shape)}")
    return values.flatten().expand(n)


def requantize(y: Tensor, multiplier: Tensor | None, offset: Tensor | None) -> Tensor:
    """``y * quant_scale + quant_offset`` as int8, or `y` itself without either."""
    if multiplier is None:
        if offset is not None:
            raise ValueError("quant_offset: expected only together with quant_scale")
        return y
    if multiplier.dtype == torch.int64:
        multiplier, packed_offset = unpack_scales(multiplier)
        offset = packed_offset if offset is None else offset
    n = y.shape[-1]
    multiplier, offset = (
        per_output("quant_scale", multiplier, n),
        per_output("quant_offset", offset, n),
    )
    assert multiplier is not None
    return saturate_int8(y * multiplier if offset is None else y * multiplier + offset)


def unpack_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 scales and offsets in the int64 words of `npu_trans_quant_param`."""
    scale = (((words & 0xFFFFFFFF) ^ 2**31) - 2**31).to(torch.int32).view(torch.float32)
    return scale, ((((words >> 37) & 0x1FF) ^ 0x100) - 0x100).float()
