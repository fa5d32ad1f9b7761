"""The quant modes of `npu_moe_init_routing_v2`. A token is quantized once, and then repeated."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_rows, check_tensor
from qmoe.functional import quantize_fused, spread_tokens
from qmoe.npu._dtypes import DType, dtype_named, hifloat8

_NONE, _STATIC, _INT8, _INT4 = -1, 0, 1, 13
_FP8 = torch.float8_e5m2, torch.float8_e4m3fn
_FP4 = torch.float4_e2m1fn_x2


def quantize_and_spread(
    x: Tensor,
    places: Tensor,
    counts: Tensor,
    size: int,
    mode: int,
    scale: Tensor | None,
    offset: Tensor | None,
    x_dtype: DType | None,
) -> tuple[Tensor, Tensor]:
    """`size` rows and their scales. `counts` says how many rows belong to each active expert."""
    if scale is not None:
        check_tensor("scale", scale)
    if offset is not None and mode != _STATIC:
        raise ValueError(f"offset: is not supported with quant_mode={mode}")
    if mode == _NONE:
        codes, scales = x, _given_scales(x, scale, x_dtype)
    else:
        dtype_named("x_dtype", x_dtype, (torch.quint4x2 if mode == _INT4 else x.dtype,))
        width = check_rows("x", x)[1]
        if mode == _INT8 and scale is not None and scale.ndim == 2 and scale.shape[0] != 1:
            check("scale", scale, (counts.shape[0], width), FLOATS, x.device)
            return _smooth_by_expert(x, places, counts, size, scale)
        codes, scales = _quantize(x, mode, scale, offset)
    rows = spread_tokens(codes, places, size)
    if scales is None:
        return rows, rows.new_zeros(size, dtype=torch.float32)
    return rows, spread_tokens(scales, places, size)


def _given_scales(x: Tensor, scale: Tensor | None, x_dtype: DType | None) -> Tensor | None:
    """One for each token, or for fp8 and fp4 a byte for each 32 values, in pairs."""
    in_bytes = (hifloat8, _FP4) if x.dtype in (torch.uint8, torch.int8) else ()
    dtype = dtype_named("x_dtype", x_dtype, (x.dtype, *in_bytes)) or x.dtype
    tokens, width = x.shape
    if scale is None or scale.itemsize > 1 or dtype not in (*_FP8, _FP4):
        check("scale", scale, (tokens,), FLOATS, x.device)
        return None if scale is None else scale.float()
    pairs = (width * (2 if dtype == _FP4 else 1) + 63) // 64
    shape = (tokens, 2 * pairs) if scale.ndim == 2 else (tokens, pairs, 2)
    check("scale", scale, shape, (torch.uint8, torch.float8_e8m0fnu), x.device)
    return scale.view(torch.uint8).reshape(tokens, pairs, 2)


def _smooth_by_expert(
    x: Tensor, places: Tensor, counts: Tensor, size: int, smooth: Tensor
) -> tuple[Tensor, Tensor]:
    """Here alone the copies of a token differ, so each is quantized."""
    rows, ends = spread_tokens(x, places, size), counts.cumsum(0).clamp(max=size)
    codes, scales = quantize_fused(rows, smooth, None, ends, gate="none", scaling="dynamic", bits=8)
    filled = spread_tokens(scales.new_ones(x.shape[0], dtype=torch.bool), places, size)
    return codes, scales.where(filled, 0)


def _quantize(
    x: Tensor, mode: int, scale: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    width = x.shape[1]
    if mode == _STATIC:
        factors = _one_for_all("scale", scale, x), _one_for_all("offset", offset, x)
        return quantize_fused(x, *factors, gate="none", scaling="static", bits=8)[0], None
    if mode in (_INT8, _INT4):
        check("scale", scale, (1, width), FLOATS, x.device)
        if mode == _INT8:
            return quantize_fused(x, scale, gate="none", scaling="dynamic", bits=8)
        if width % 2:
            raise ValueError(f"x: int4 needs an even width, got {width}")
        codes, scales = quantize_fused(x, scale, gate="none", scaling="dynamic", bits=4)
        return codes ^ 0x88, scales  # two's complement
    raise ValueError(f"quant_mode: {mode} is not supported")


def _one_for_all(name: str, value: Tensor | None, x: Tensor) -> Tensor:
    if value is None:
        raise ValueError(f"{name}: expected a tensor of shape [1] in this quant_mode")
    check(name, value, (1,), FLOATS, x.device)
    return value.expand(1, x.shape[1])
