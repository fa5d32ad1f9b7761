"""The quant modes of `npu_moe_init_routing_v2`. A token is quantized once, and then repeated."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.checks import FLOATS, check, check_rows, check_tensor
from qmoe.formats import decode_e8m0, encode_hifloat8
from qmoe.functional import quantize_fused, spread_tokens
from qmoe.npu._dtypes import DType, dtype_named, hifloat8
from qmoe.npu._floats import E2M1, FP8, LARGEST, quantize_dynamic, quantize_mx

_E5M2, _E4M3 = torch.float8_e5m2, torch.float8_e4m3fn
_NONE, _STATIC, _INT8, _MXFP4, _INT4 = -1, 0, 1, 9, 13
_HIF8_CAST, _HIF8_STATIC, _HIF8_DYNAMIC = 6, 7, 8
# Of the fp8 modes: the dtype, and the floor under a block's largest magnitude.
_MXFP8 = {2: (_E5M2, 0.0), 3: (_E4M3, 0.0), 16: (_E5M2, 1e-4), 17: (_E4M3, 1e-4)}
_FP8_POWERS = {4: (_E5M2, 0.0), 5: (_E4M3, 0.0), 14: (_E5M2, 1e-4), 15: (_E4M3, 1e-4)}
_FP8_BLOCKS = {11: _E5M2, 12: _E4M3}
_WIDE_BLOCK = 128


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
        if mode == _INT8 and scale.shape == x.shape[:1] == (0,):  # Ascend lets this pass
            scale = None
    if offset is not None and mode not in (_STATIC, _HIF8_STATIC):
        raise ValueError(f"offset: is not supported with quant_mode={mode}")
    if mode == _NONE:
        codes, scales = x, _given_scales(x, scale, x_dtype)
    else:
        dtype = dtype_named("x_dtype", x_dtype, (x.dtype, torch.quint4x2, hifloat8, E2M1))
        if dtype == torch.quint4x2 and mode != _INT4:
            raise ValueError(
                f"x_dtype: int4 is not supported with quant_mode={mode}; use quant_mode=13"
            )
        width = check_rows("x", x)[1]
        if mode in (_INT4, _MXFP4) and width % 2:
            raise ValueError(f"x: expected an even width, for codes of 4 bits, got {width}")
        if mode == _INT8 and scale is not None and scale.ndim == 2 and scale.shape[0] != 1:
            check("scale", scale, (counts.shape[0], width), FLOATS, x.device)
            return _smooth_by_expert(x, places, counts, size, scale)
        codes, scales = _quantize(x.detach(), mode, scale, offset)
    rows = spread_tokens(codes, places, size)
    if scales is None:
        return rows, rows.new_zeros(size, dtype=torch.float32)
    return rows, spread_tokens(scales, places, size)


def _given_scales(x: Tensor, scale: Tensor | None, x_dtype: DType | None) -> Tensor | None:
    """One for each token, or for fp8 and fp4 a byte for each 32 values, in pairs."""
    in_bytes = (hifloat8, E2M1) if x.dtype in (torch.uint8, torch.int8) else ()
    dtype = dtype_named("x_dtype", x_dtype, (x.dtype, *in_bytes)) or x.dtype
    tokens, width = x.shape
    if scale is None or scale.itemsize > 1 or dtype not in (*FP8, E2M1):
        check("scale", scale, (tokens,), FLOATS, x.device)
        return None if scale is None else scale.float()
    pairs = (width * (2 if dtype == E2M1 else 1) + 63) // 64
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
        codes, scales = quantize_fused(x, scale, gate="none", scaling="dynamic", bits=4)
        return codes ^ 0x88, scales  # two's complement
    if mode == _HIF8_STATIC:
        return encode_hifloat8(x.float() * _one_for_all("scale", scale, x), saturate=True), None
    # Ascend's next three take a scale and make no use of it.
    if mode == _HIF8_DYNAMIC:
        return quantize_dynamic(x, hifloat8)
    if mode == _MXFP4:
        return quantize_mx(x, E2M1)
    if mode in _MXFP8:
        codes, scales = _with_powers_of_two(x, *_MXFP8[mode], 32)
        return codes, pad(scales, (0, scales.shape[1] % 2)).view(torch.float8_e8m0fnu)
    if mode not in (_HIF8_CAST, *_FP8_POWERS, *_FP8_BLOCKS):
        raise ValueError(f"quant_mode: {mode} is not supported")
    if scale is not None:
        raise ValueError(f"scale: is not supported with quant_mode={mode}")
    if mode == _HIF8_CAST:
        return encode_hifloat8(x), None
    if mode in _FP8_POWERS:
        codes, scales = _with_powers_of_two(x, *_FP8_POWERS[mode], _WIDE_BLOCK)
        return codes, decode_e8m0(scales).where(scales > 0, 0)
    blocks = pad(x, (0, -width % _WIDE_BLOCK)).unflatten(1, (-1, _WIDE_BLOCK))
    codes, scales = quantize_dynamic(blocks, _FP8_BLOCKS[mode])
    return codes.flatten(1)[:, :width], pad(scales, (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))


def _with_powers_of_two(
    x: Tensor, dtype: torch.dtype, least_amax: float, block: int
) -> tuple[Tensor, Tensor]:
    """fp8 codes, and for each block the least E8M0 scale that fits it, ``[T, blocks]``."""
    top = limit = LARGEST[dtype]
    if x.dtype == torch.float16 and block == 32:
        limit *= 449.9 / 448  # Ascend cuts amax to bf16, whose next value after 448 is 450
    codes, scales = quantize_mx(x, dtype, block_size=block, fit_under=limit, least_amax=least_amax)
    scales = scales.flatten(1)[:, : (x.shape[1] + block - 1) // block]
    if least_amax:  # which holds for a block of zeros too
        scales = scales.clamp(min=127 + math.ceil(math.log2(least_amax / top)))
    return codes, scales


def _one_for_all(name: str, value: Tensor | None, x: Tensor) -> Tensor:
    if value is None:
        raise ValueError(f"{name}: expected a tensor of shape [1] in this quant_mode")
    check(name, value, (1,), FLOATS, x.device)
    return value.expand(1, x.shape[1])
