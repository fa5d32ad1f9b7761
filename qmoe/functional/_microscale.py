"""MX quantization: floats of 4 or 8 bits, with a power of two as the scale of each block."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.checks import check_choice, check_rows
from qmoe._runtime.memory import new_result
from qmoe.formats import BLOCK, decode_e8m0, join_nibbles
from qmoe.functional._op import define_op
from qmoe.kernels import MX_ROUNDINGS, ops

_UNDER_HALF = 0.5 - 2**-25  # adding a whole half would carry this very value up to 1

# In the order of Ascend's numbers for them. Ties go to even in "rint", and outwards in "round".
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "rint": torch.round,
    "round": lambda x: (x.abs() + _UNDER_HALF).floor().copysign(x),
    "floor": torch.floor,
    "ceil": torch.ceil,
    "trunc": torch.trunc,
}


class Minifloat(NamedTuple):
    """A narrow float with a sign, an exponent, a mantissa and subnormals."""

    bits: int
    mantissa: int
    least_exponent: int  # of a normal value
    largest: float


def encode_minifloat(values: Tensor, form: Minifloat, round_mode: str) -> Tensor:
    """fp32 without NaN -> a uint8 code for each value, saturating."""
    values, least = values.clamp(-form.largest, form.largest), 127 + form.least_exponent
    exponents = ((values.view(torch.int32) >> 23) & 255).clamp(min=least)
    steps = ((exponents - form.mantissa) << 23).view(torch.float32)
    sizes = ROUNDINGS[round_mode](values / steps).abs() + (exponents - least) * 2**form.mantissa
    return sizes.to(torch.uint8) | (values.signbit().to(torch.uint8) << (form.bits - 1))


def microscale(
    x: Tensor,
    form: Minifloat,
    *,
    packed: bool = False,
    block_size: int = BLOCK,
    round_mode: str = "rint",
    fit_under: float | None = None,
    least_amax: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """``[..., K]`` -> uint8 codes, and pairs of E8M0 scales ``[..., ceil(blocks / 2), 2]``.

    A block of zeros has the byte 0. One with NaN or infinity has 255, which is NaN, and zero codes.

    Args:
        packed: put two codes of 4 bits in each byte, the first in the low nibble.
        fit_under: take the least scale that brings `amax` down to this. Without it the scale is
            OCP's, which gives `amax` the form's top exponent, where it may saturate.
        least_amax: a floor under `amax`, except in a block of zeros.
    """
    return _op(_Arguments(x.detach(), form, packed, block_size, round_mode, fit_under, least_amax))


class _Arguments(NamedTuple):
    x: Tensor
    form: Minifloat
    packed: bool
    block_size: int
    round_mode: str
    fit_under: float | None
    least_amax: float


def _pairs(a: _Arguments) -> int:
    return (a.x.shape[-1] + 2 * a.block_size - 1) // (2 * a.block_size)


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor]:
    *rows, width = check_rows("x", a.x)
    check_choice("round_mode", a.round_mode, MX_ROUNDINGS)
    if not 0 < a.block_size <= 1024 or a.block_size % BLOCK:
        raise ValueError(f"block_size: expected a multiple of 32 up to 1024, got {a.block_size}")
    if a.packed and width % 2:
        raise ValueError(f"x: expected an even last dimension to pack, got {list(a.x.shape)}")
    codes = new_result(a.x, (*rows, width // 2 if a.packed else width), torch.uint8)
    return codes, codes.new_empty((*rows, _pairs(a), 2))


def _definition(a: _Arguments) -> tuple[Tensor, Tensor]:
    width, shape = a.x.shape[-1], (_pairs(a), 2, a.block_size)
    blocks = pad(a.x.float(), (0, math.prod(shape) - width)).unflatten(-1, shape)
    amax = blocks.abs().amax(-1)
    bits = torch.where(amax > 0, amax.clamp(min=a.least_amax), 0).view(torch.int32)
    if a.fit_under:  # the difference of two floats' bits has the exponent of their ratio
        exponents = 127 - ((torch.full_like(amax, a.fit_under).view(torch.int32) - bits) >> 23)
    else:
        exponents = (bits >> 23) - int(math.log2(a.form.largest))
    scale = torch.where(amax.isfinite(), exponents.clamp(min=0), 255)
    values = (blocks * decode_e8m0((254 - scale) & 255)[..., None]).nan_to_num_(0)
    codes = encode_minifloat(values.flatten(-3)[..., :width], a.form, a.round_mode)
    return join_nibbles(codes) if a.packed else codes, scale


_op = define_op(
    "microscale",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.microscale(out, *a),
    only_on="cpu",
    differentiable=False,
)
