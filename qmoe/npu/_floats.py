"""Quantizing to the narrow types as Ascend stores them, and reading them back.

fp8 has torch's dtypes. HiFloat8 and E8M0 scales are uint8, and so is fp4, with two neighbours along
the last dimension in each byte, the first in the low nibble.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats import (
    decode_e2m1,
    decode_e8m0,
    decode_hifloat8,
    encode_e2m1,
    encode_hifloat8,
    join_nibbles,
    split_nibbles,
)
from qmoe.npu._dtypes import DType, float4_e1m2fn_x2, hifloat8

E2M1, E1M2 = torch.float4_e2m1fn_x2, float4_e1m2fn_x2
FP4: tuple[DType, ...] = (E2M1, E1M2)
FP8: tuple[DType, ...] = (torch.float8_e4m3fn, torch.float8_e5m2)

LARGEST: dict[DType, float] = {
    torch.int8: 127.0,
    torch.quint4x2: 7.0,
    torch.float8_e4m3fn: 448.0,
    torch.float8_e5m2: 57344.0,
    hifloat8: 32768.0,
    E2M1: 6.0,
    E1M2: 1.75,
}

_UNDER_HALF = 0.5 - 2**-25  # adding a whole half would carry this very value up to 1

# In the order of Ascend's numbers for them. Ties go to even in "rint", and outwards in "round".
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "rint": torch.round,
    "round": lambda x: (x.abs() + _UNDER_HALF).floor().copysign(x),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
}


def encode(values: Tensor, dtype: DType, round_mode: str = "rint") -> Tensor:
    """fp32 without NaN -> codes, saturating. int4 is packed like fp4.

    Only integers and fp4 heed `round_mode`.
    """
    top, rounded = LARGEST[dtype], ROUNDINGS[round_mode]
    if dtype in (torch.int8, torch.quint4x2):
        codes = rounded(values.clamp(-top - 1, top)).to(torch.int8)
        return codes if dtype == torch.int8 else join_nibbles(codes.view(torch.uint8) & 15)
    values = values.clamp(-top, top)
    if dtype == hifloat8:
        return encode_hifloat8(values)
    if dtype == E1M2:
        sizes = rounded(4 * values).abs()
    elif dtype == E2M1:
        steps = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp(min=1) / 2
        sizes = encode_e2m1((rounded(values / steps) * steps).abs())
    else:
        assert isinstance(dtype, torch.dtype)
        return values.to(dtype)
    return join_nibbles(sizes.to(torch.uint8) | (values.signbit().to(torch.uint8) << 3))


def decode(codes: Tensor, dtype: DType) -> Tensor:
    """The codes of a float type -> fp32. fp4 may come in bytes or words of any dtype."""
    if dtype == hifloat8:
        return decode_hifloat8(codes)
    if dtype not in FP4:
        return codes.float()
    nibbles = split_nibbles(codes.contiguous().view(torch.uint8))
    if dtype == E2M1:
        return decode_e2m1(nibbles)
    return (nibbles & 7).float() * torch.where(nibbles < 8, 0.25, -0.25).float()


def quantize_dynamic(
    x: Tensor,
    dtype: DType,
    *,
    dim: int | tuple[int, ...] = -1,
    largest: float = 0.0,
    round_mode: str = "rint",
    invert: bool = False,
) -> tuple[Tensor, Tensor]:
    """Codes, and the fp32 dequant scales ``amax / largest`` or, with `invert`, the multipliers.

    `amax` is taken over `dim`, and a `largest` of 0 means the type's own. Zeros, NaN and infinity
    are treated as in `functional.quantize_activations`.
    """
    x = x.detach().float()
    amax = x.abs().amax(dim, keepdim=True)
    top = torch.full_like(amax, largest or LARGEST[dtype])  # a scalar would divide less exactly
    multiplier = top / amax
    usable = multiplier.isfinite() & amax.isfinite()
    scale = multiplier if invert else amax / top
    scale = torch.where(usable, scale, torch.where(amax.isfinite(), 1.0, torch.nan))
    return encode(torch.where(usable, x * multiplier, 0), dtype, round_mode), scale.squeeze(dim)


def quantize_mx(
    x: Tensor,
    dtype: DType,
    *,
    axis: int = -1,
    block_size: int = 32,
    round_mode: str = "rint",
    fit_under: float | None = None,
    least_amax: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Codes, and an E8M0 scale for each block along `axis`. Scales come in pairs of neighbours:
    ``[..., K, ...]`` gives ``[..., ceil(K / block_size / 2), ..., 2]``.

    A block of zeros has the byte 0. One with NaN or infinity has 255, which is NaN, and zero codes.

    Args:
        fit_under: take the least scale that brings `amax` down to this. Without it the scale is
            OCP's, which gives `amax` the type's top exponent, where it may saturate.
        least_amax: a floor under `amax`, except in a block of zeros.
    """
    x, axis = x.detach().float().movedim(axis, -1), axis % x.ndim
    width, pair = x.shape[-1], 2 * block_size
    pairs = (width + pair - 1) // pair
    blocks = pad(x, (0, pairs * pair - width)).unflatten(-1, (pairs, 2, block_size))
    amax = blocks.abs().amax(-1)
    bits = torch.where(amax > 0, amax.clamp(min=least_amax), 0).view(torch.int32)
    if fit_under is None:
        exponents = (bits >> 23) - int(math.log2(LARGEST[dtype]))
    else:  # the difference of two floats' bits has the exponent of their ratio
        exponents = 127 - ((torch.full_like(amax, fit_under).view(torch.int32) - bits) >> 23)
    scale = torch.where(amax.isfinite(), exponents.clamp(min=0), 255)
    inverse = decode_e8m0((254 - scale) & 255)
    values = (blocks * inverse[..., None]).nan_to_num_(0).flatten(-3)[..., :width]
    codes = encode(values.movedim(-1, axis), dtype, round_mode)
    return codes.contiguous(), scale.to(torch.uint8).movedim(-2, axis).contiguous()


def decode_mx(
    codes: Tensor, scale: Tensor, dtype: DType, *, axis: int = -1, block_size: int = 32
) -> Tensor:
    """The fp32 values that the results of `quantize_mx` stand for."""
    values, axis = decode(codes, dtype), axis % codes.ndim
    scales = decode_e8m0(scale.view(torch.uint8)).movedim(-1, axis + 1).flatten(axis, axis + 1)
    return values * scales.repeat_interleave(block_size, axis).narrow(axis, 0, values.shape[axis])
