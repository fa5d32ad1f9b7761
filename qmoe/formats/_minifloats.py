"""The small floats that torch cannot compute with: HiFloat8, E2M1, and E8M0 scales."""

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


def _midpoints(sizes: Sequence[float]) -> Tensor:
    """They are exact in fp32."""
    return _table([(a + b) / 2 for a, b in itertools.pairwise(sizes)])


_HIFLOAT8_VALUES, _HIFLOAT8_CODES = _table(_HIFLOAT8), _table(_HIFLOAT8_BY_SIZE, torch.uint8)
_HIFLOAT8_EDGES, _E2M1_EDGES = _midpoints(sorted(_HIFLOAT8_SLOTS)), _midpoints(_E2M1)
_E2M1_VALUES = _table([*_E2M1, *(-size for size in _E2M1)])
_E8M0_VALUES = _table([*(2.0 ** (byte - 127) for byte in range(255)), math.nan])


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return constant_on(codes.device, table)[codes.int()]


def _nearest(edges: Tensor, x: Tensor, ties_up: bool) -> Tensor:
    """The index of the size that is nearest to ``|x|``."""
    x = x.abs().to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    return torch.bucketize(x, constant_on(x.device, edges).to(x.dtype), right=ties_up)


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
    place = _nearest(_HIFLOAT8_EDGES, values, ties_up=True)
    codes = _look_up(_HIFLOAT8_CODES, place.clamp(max=126) if saturate else place)
    codes = torch.where((values < 0) & (codes != 0), codes | 0x80, codes)
    return codes.masked_fill(values.isnan(), 0 if saturate else _HIFLOAT8_NAN)


def decode_e2m1(nibbles: Tensor) -> Tensor:
    return _look_up(_E2M1_VALUES, nibbles)


def encode_e2m1(values: Tensor) -> Tensor:
    """Finite floats -> nibbles, saturating, with ties to the even code."""
    down, up = (_nearest(_E2M1_EDGES, values, ties_up) for ties_up in (False, True))
    return torch.where(down % 2 == 0, down, up) + 8 * (values < 0)


def decode_e8m0(codes: Tensor) -> Tensor:
    return _look_up(_E8M0_VALUES, codes)
