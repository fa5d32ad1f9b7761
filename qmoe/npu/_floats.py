"""Quantizing to the narrow types as Ascend stores them, and reading them back.

fp8 has torch's dtypes. HiFloat8 and E8M0 scales are uint8, and so is fp4, with two neighbours along
the last dimension in each byte, the first in the low nibble.
"""

from typing import Any, cast

import torch
from torch import Tensor

from qmoe.formats import (
    decode_e2m1,
    decode_hifloat8,
    encode_hifloat8,
    join_nibbles,
    split_nibbles,
)
from qmoe.functional import ROUNDINGS, Minifloat, encode_minifloat, microscale, scale_to_fit
from qmoe.npu._dtypes import DType, float4_e1m2fn_x2, hifloat8

E2M1, E1M2 = torch.float4_e2m1fn_x2, float4_e1m2fn_x2
FP4: tuple[DType, ...] = (E2M1, E1M2)
FP8: tuple[DType, ...] = (torch.float8_e4m3fn, torch.float8_e5m2)

_FORMS: dict[DType, Minifloat] = {
    torch.float8_e4m3fn: Minifloat(8, 3, -6, 448.0),
    torch.float8_e5m2: Minifloat(8, 2, -14, 57344.0),
    E2M1: Minifloat(4, 1, 0, 6.0),
    E1M2: Minifloat(4, 2, 0, 1.75),
}
LARGEST: dict[DType, float] = {torch.int8: 127.0, torch.quint4x2: 7.0, hifloat8: 32768.0}
LARGEST |= {dtype: form.largest for dtype, form in _FORMS.items()}


def encode(values: Tensor, dtype: DType, round_mode: str = "rint") -> Tensor:
    """fp32 without NaN -> codes, saturating. int4 is packed like fp4.

    Only integers and fp4 heed `round_mode`.
    """
    top = LARGEST[dtype]
    if dtype in FP4:
        return join_nibbles(encode_minifloat(values, _FORMS[dtype], round_mode))
    if dtype == hifloat8:
        return encode_hifloat8(values, saturate=True)
    if dtype in FP8:
        return values.clamp(-top, top).to(cast(torch.dtype, dtype))
    codes = ROUNDINGS[round_mode](values.clamp(-top - 1, top)).to(torch.int8)
    return codes if dtype == torch.int8 else join_nibbles(codes.view(torch.uint8) & 15)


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
    values, scale = scale_to_fit(x.detach().float(), largest or LARGEST[dtype], dim, invert)
    return encode(values, dtype, round_mode), scale


def quantize_mx(
    x: Tensor, dtype: DType, *, axis: int = -1, **options: Any
) -> tuple[Tensor, Tensor]:
    """`functional.microscale` along any axis: scales are ``[..., pairs of blocks, ..., 2]``."""
    axis %= x.ndim
    packed = dtype in FP4 and axis == x.ndim - 1
    codes, scale = microscale(x.movedim(axis, -1), _FORMS[dtype], packed=packed, **options)
    codes, scale = codes.movedim(-1, axis).contiguous(), scale.movedim(-2, axis).contiguous()
    if dtype in FP8:
        return codes.view(cast(torch.dtype, dtype)), scale
    return codes if packed else join_nibbles(codes), scale
