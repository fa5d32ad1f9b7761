"""int4 codes in bytes: offset binary, low nibble first."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad


def pack_int4(values: Tensor) -> Tensor:
    """Integers in [-8, 7], ``[..., K]`` -> uint8 ``[..., ceil(K / 2)]``."""
    if values.is_floating_point():
        raise ValueError(f"values: expected integers, got {values.dtype}")
    if values.numel() and not -8 <= int(values.min()) <= int(values.max()) <= 7:
        raise ValueError(
            f"values: expected the range [-8, 7], got [{int(values.min())}, {int(values.max())}]"
        )
    return join_nibbles((values + 8).to(torch.uint8))


def join_nibbles(nibbles: Tensor) -> Tensor:
    """uint8 values below 16, two to a byte."""
    nibbles = pad(nibbles, (0, nibbles.shape[-1] % 2))
    return nibbles[..., 0::2] | (nibbles[..., 1::2] << 4)


def split_nibbles(data: Tensor) -> Tensor:
    return rearrange([data & 15, data >> 4], "half ... byte -> ... (byte half)")


def unpack_int4(codes: Tensor, count: int) -> Tensor:
    """uint8 ``[..., ceil(count / 2)]`` -> int8 ``[..., count]``."""
    if codes.dtype != torch.uint8 or codes.shape[-1] != (count + 1) // 2:
        raise ValueError(
            f"codes: expected uint8 [..., {(count + 1) // 2}], "
            f"got {codes.dtype} {list(codes.shape)}"
        )
    return split_nibbles(codes)[..., :count].to(torch.int8) - 8


def words_to_bytes(words: Tensor, signed: bool) -> Tensor:
    """Ascend's int32 words of eight nibbles as qmoe's bytes. Its int4 is two's complement."""
    data = words.flatten().contiguous().view(torch.uint8)
    data = data.view(*words.shape[:-1], 4 * words.shape[-1])
    return data ^ 0x88 if signed else data
