"""The small floats that torch cannot compute with: HiFloat8, E2M1, and E8M0 scales."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe._runtime.devices import constant_on

FP8_MAX = 448.0
FP4_MAX = 6.0
HIFLOAT8_FINEST = 15.0  # the largest value that has all three mantissa bits

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_HIFLOAT8_INFINITY, _HIFLOAT8_NAN = 0x6F, 0x80
_HIFLOAT8_MAX = 32768.0


def _hifloat8_magnitude(code: int) -> float:
    """Seven bits: a prefix for the exponent's width, a sign-magnitude exponent, a mantissa."""
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    width = sum(code >= first for first in (0x10, 0x20, 0x40, 0x60))
    steps, half = 2 ** min(3, 5 - width), 2**width // 2
    field = code // steps % 2**width
    return 2.0 ** (half + field if field < half else -field) * (1 + code % steps / steps)


# Infinity has the slot of 49152, and takes the values that would round to it.
_HIFLOAT8_SLOTS = [_hifloat8_magnitude(code) for code in range(128)]
_HIFLOAT8_BY_SIZE = sorted(range(128), key=_HIFLOAT8_SLOTS.__getitem__)
_HIFLOAT8 = [math.inf if c == _HIFLOAT8_INFINITY else v for c, v in enumerate(_HIFLOAT8_SLOTS)]
_HIFLOAT8 += [math.nan, *(-value for value in _HIFLOAT8[1:])]


def _table(values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu")


def _nearest_hifloat8() -> Tensor:
    """The code for each value of a positive double's leading 16 bits, with ties going up.

    No midpoint between two codes has more than their four bits of mantissa.
    """
    edges = [(a + b) / 2 for a, b in itertools.pairwise(sorted(_HIFLOAT8_SLOTS))]
    sizes = (torch.arange(2**15, device="cpu") << 48).view(torch.float64)
    places = torch.bucketize(sizes, _table(edges, torch.float64), right=True)
    return _table(_HIFLOAT8_BY_SIZE, torch.uint8)[places]


_HIFLOAT8_VALUES, _HIFLOAT8_CODES = _table(_HIFLOAT8), _nearest_hifloat8()
_E2M1_VALUES = _table([*_E2M1, *(-size for size in _E2M1)])
_E8M0_VALUES = _table([*(2.0 ** (byte - 127) for byte in range(255)), math.nan])


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return constant_on(codes.device, table)[codes.int()]


def decode_hifloat8(codes: Tensor) -> Tensor:
    """HiFloat8 bytes, as uint8 or int8 -> fp32."""
    if codes.dtype not in (torch.uint8, torch.int8):
        raise ValueError(f"codes: expected dtype torch.uint8 or torch.int8, got {codes.dtype}")
    return _look_up(_HIFLOAT8_VALUES, codes.view(torch.uint8))


def encode_hifloat8(values: Tensor, *, saturate: bool = False) -> Tensor:
    """Floats -> the uint8 codes of the nearest HiFloat8 values, ties away from zero.

    Args:
        saturate: turn overflow and infinity into 32768, and NaN into 0.
    """
    if not values.is_floating_point():
        raise ValueError(f"values: expected floats, got {values.dtype}")
    sizes = values.detach().double().abs()
    sizes = sizes.clamp(max=_HIFLOAT8_MAX) if saturate else sizes
    codes = _look_up(_HIFLOAT8_CODES, (sizes.view(torch.int64) >> 48) & 0x7FFF)
    codes = torch.where((values < 0) & (codes != 0), codes | 0x80, codes)
    return codes.masked_fill(values.isnan(), 0 if saturate else _HIFLOAT8_NAN)


def decode_e2m1(nibbles: Tensor) -> Tensor:
    return _look_up(_E2M1_VALUES, nibbles)


def encode_e2m1(values: Tensor) -> Tensor:
    """Finite floats -> nibbles, saturating, with ties to the even code."""
    size = values.abs()
    # Codes are 0.5 apart up to 2, then 1 apart up to 4, and then 2: the least of three lines.
    lines = (2 * size).round_(), size.round() + 2, (size / 2).round_() + 4
    return functools.reduce(torch.minimum, lines).clamp(max=7).long() + 8 * (values < 0)


def decode_e8m0(codes: Tensor) -> Tensor:
    return _look_up(_E8M0_VALUES, codes)
