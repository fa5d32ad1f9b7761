"""Ascend's numbers for dtypes, which its operators take in the place of a `torch.dtype`."""

from collections.abc import Sequence

import torch

from qmoe.functional import HIFLOAT8

DType = torch.dtype | int

# CANN's own numbers, plus 256.
float32 = 256
float16 = 257
int8 = 258
int32 = 259
uint8 = 260
int64 = 265
bfloat16 = 283
float8_e5m2 = 291
float8_e4m3fn = 292
# These five name what torch_npu keeps in plain bytes or words.
int4 = 285
hifloat8 = HIFLOAT8
float8_e8m0fnu = 293
float4_e2m1fn_x2 = 296
float4_e1m2fn_x2 = 297

# For each of torch's dtypes, its number in torch and its number on Ascend.
_NUMBERS = {
    torch.uint8: (0, uint8),
    torch.int8: (1, int8),
    torch.int32: (3, int32),
    torch.int64: (4, int64),
    torch.float16: (5, float16),
    torch.float32: (6, float32),
    torch.bfloat16: (15, bfloat16),
    torch.quint4x2: (16, int4),
    torch.float8_e5m2: (23, float8_e5m2),
    torch.float8_e4m3fn: (24, float8_e4m3fn),
    torch.float8_e8m0fnu: (44, float8_e8m0fnu),
    torch.float4_e2m1fn_x2: (45, float4_e2m1fn_x2),
}
_DTYPES: dict[DType, DType] = {n: dtype for dtype, numbers in _NUMBERS.items() for n in numbers}
_NAMES: dict[DType, str] = {hifloat8: "hifloat8", float4_e1m2fn_x2: "float4_e1m2fn_x2"}


def dtype_named(name: str, given: DType | None, allowed: Sequence[DType]) -> DType | None:
    """The dtype that an argument names: torch's, or a number if torch has none. None stays None."""
    found = given if given is None else _DTYPES.get(given, given)
    if found is not None and found not in allowed:
        *expected, got = (_NAMES.get(dtype, repr(dtype)) for dtype in (*allowed, found))
        raise ValueError(f"{name}: expected {' or '.join(expected) or None}, got {got}")
    return found
