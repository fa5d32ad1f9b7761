"""Codes of 2, 3 or 4 bits that stand for the entries of a table of small integers.

All three are stored as nibbles, low nibble first, so that a byte shuffle can look them up. A block
of 32 narrower codes takes 16 or 24 nibbles, whose spare top bits hold the block's last codes.
"""

from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._packing import join_nibbles, split_nibbles

BLOCK = 32  # the run of channels that the integer kernels sum before they scale


def encode_levels(levels: tuple[int, ...], units: Tensor) -> Tensor:
    """The index of the nearest of these rising integers, or of the higher one of two.

    What was divided by a scale of zero counts as zero.
    """
    low, high = 2 * levels[0], 2 * levels[-1]
    # Midpoints are whole halves, so a list with an entry for each half saves a search.
    nearest = [sum(half >= a + b for a, b in pairwise(levels)) for half in range(low, high + 1)]
    halves = units.nan_to_num_(0, 0, 0).mul_(2).floor_().clamp_(low, high).sub_(low)
    return _look_up(units.new_tensor(nearest, dtype=torch.uint8), halves)


def decode_levels(levels: tuple[int, ...], codes: Tensor) -> Tensor:
    return _look_up(codes.new_tensor(levels, dtype=torch.float32), codes)


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten().int()).view(places.shape)


def pack_blocks(bits: int, codes: Tensor) -> Tensor:
    """uint8 codes ``[..., K]`` as `bits` bytes for each 8, in whole blocks."""
    blocks = pad(codes, (0, -codes.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    own, rest = blocks.split([8 * bits, BLOCK - 8 * bits], -1)
    if bits == 3:
        rest = torch.cat([rest >> bit & 1 for bit in range(3)], -1)
    return join_nibbles((own if bits == 4 else own | rest << bits).flatten(-2))


def unpack_blocks(bits: int, data: Tensor, count: int) -> Tensor:
    """The first `count` codes of each row."""
    nibbles = split_nibbles(data).unflatten(-1, (-1, 8 * bits))
    if bits == 4:
        return nibbles.flatten(-2)[..., :count]
    rest = nibbles >> bits
    if bits == 3:
        low, middle, high = rearrange(rest, "... (bit code) -> bit ... code", bit=3)
        rest = low | middle << 1 | high << 2
    return torch.cat([nibbles & (2**bits - 1), rest], -1).flatten(-2)[..., :count]
