"""Ascend's packed weights and scales."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check_choice, check_dtype
from qmoe.formats import pack_int4
from qmoe.npu._common import renaming

_DROPPED_BITS = 13  # of a scale's mantissa


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """int32 values in [-8, 7], ``[..., N]`` -> int32 words ``[..., N / 8]``, low nibble first.

    `inner_k_tiles` is unused, as it is on Ascend.
    """
    check_dtype("weight", weight.dtype, (torch.int32, torch.int8, torch.int64))
    if not weight.ndim or not weight.shape[-1] or weight.shape[-1] % 8:
        raise ValueError(
            f"weight: expected a last dimension that is a multiple of 8, got {list(weight.shape)}"
        )
    with renaming(values="weight"):
        return (pack_int4(weight) ^ 0x88).contiguous().view(torch.int32)


def npu_trans_quant_param(
    scale: Tensor, offset: Tensor | None = None, round_mode: int = 0
) -> Tensor:
    """Pack each scale, cut to 19 bits, and its offset, as 9, into an int64.

    Args:
        round_mode: 0 truncates the scale, and 1 rounds it to the nearest, ties to even.
    """
    check_dtype("scale", scale.dtype, FLOATS)
    check_choice("round_mode", round_mode, (0, 1))
    bits = scale.float().view(torch.int32).long() & 0xFFFFFFFF
    if round_mode:
        half = 2 ** (_DROPPED_BITS - 1) - 1 + ((bits >> _DROPPED_BITS) & 1)
        bits = torch.where(scale.isnan(), bits, bits + half)
    words = (bits >> _DROPPED_BITS << _DROPPED_BITS) | 2**46
    if offset is None:
        return words
    if 1 not in (scale.numel(), offset.numel()) and offset.shape != scale.shape:
        raise ValueError(
            f"offset: expected shape {list(scale.shape)} or [1], got {list(offset.shape)}"
        )
    return words | ((offset.float().round().clamp(-256, 255).long() & 0x1FF) << 37)
