"""Ascend's packed weights and scales, and its layouts in memory."""

import enum

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qmoe._runtime.checks import FLOATS, check_choice, check_dtype, check_tensor
from qmoe.formats import pack_int4
from qmoe.npu._common import renaming
from qmoe.npu._dtypes import DType
from qmoe.npu._floats import E2M1, decode, encode

_DROPPED_BITS = 13  # of a scale's mantissa


class Format(enum.IntEnum):
    """Ascend's layouts in memory, for `npu_format_cast`."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


_FORMATS = tuple(map(int, Format))


def npu_format_cast(
    input: Tensor,
    acl_format: int | Tensor,
    customize_dtype: DType | None = None,
    *,
    input_dtype: DType | None = None,
) -> Tensor:
    """`input` itself. Ascend retiles its memory, which changes no value, shape or dtype.

    Args:
        acl_format: a `Format`, its number, or a tensor whose layout is wanted.
        customize_dtype, input_dtype: unused. They only choose the size of Ascend's tiles.
    """
    check_tensor("input", input)
    if not isinstance(acl_format, Tensor) and acl_format not in _FORMATS:
        raise ValueError(f"acl_format: expected a Format or its number, got {acl_format!r}")
    return input


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """``[..., N]`` -> words ``[..., N / 8]`` of eight nibbles, the lowest first.

    Args:
        weight: int32 values in [-8, 7], which give int32 words; or fp32 values that E2M1 holds
            exactly, which give fp32 words.
        inner_k_tiles: unused, as it is on Ascend.
    """
    check_tensor("weight", weight)
    check_dtype("weight", weight.dtype, (torch.int32, torch.int8, torch.int64, torch.float32))
    if not weight.ndim or not weight.shape[-1] or weight.shape[-1] % 8:
        raise ValueError(
            f"weight: expected a last dimension that is a multiple of 8, got {list(weight.shape)}"
        )
    if weight.dtype == torch.float32:
        codes = encode(weight.detach(), E2M1)
        if not is_compiling() and (wrong := decode(codes, E2M1) != weight).any():
            raise ValueError(
                "weight: expected fp4 values, which are 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their "
                f"negatives, got {weight[wrong][0].item()}"
            )
        return codes.contiguous().view(torch.float32)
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
