"""Ascend's numbers for dtypes, which its operators take in the place of a `torch.dtype`."""

from collections.abc import Sequence

import torch

DType = torch.dtype | int

HIFLOAT8, FLOAT4_E1M2 = 290, 297  # torch has neither

# For each of torch's dtypes, its number in torch and its number on Ascend: CANN's own, plus 256.
NUMBERS = {
    torch.uint8: (0, 260),
    torch.int8: (1, 258),
    torch.int32: (3, 259),
    torch.int64: (4, 265),
    torch.float16: (5, 257),
    torch.float32: (6, 256),
    torch.bfloat16: (15, 283),
    torch.quint4x2: (16, 285),
    torch.float8_e5m2: (23, 291),
    torch.float8_e4m3fn: (24, 292),
    torch.float8_e8m0fnu: (44, 293),
    torch.float4_e2m1fn_x2: (45, 296),
}
_DTYPES: dict[DType, DType] = {n: dtype for dtype, numbers in NUMBERS.items() for n in numbers}
_NAMES: dict[DType, str] = {HIFLOAT8: "hifloat8", FLOAT4_E1M2: "float4_e1m2fn_x2"}


def dtype_named(name: str, given: DType | None, allowed: Sequence[DType]) -> DType | None:
    """The dtype that an argument names: torch's, or a number if torch has none. None stays None."""
    if given is None:
        return None
    if isinstance(given, list | torch.Tensor):
        raise TypeError(f"{name}: expected a dtype or its number, got {type(given).__name__}")
    found = _DTYPES.get(given, given)
    if found not in allowed:
        *expected, got = (_NAMES.get(dtype, repr(dtype)) for dtype in (*allowed, found))
        raise ValueError(f"{name}: expected {' or '.join(expected) or None}, got {got}")
    return found
