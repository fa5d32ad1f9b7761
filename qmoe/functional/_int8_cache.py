"""Keys and values in 8 bits: a head's `D` codes, and then the four bytes of its fp32 scale.

Since a row carries its scale, a cache pages, copies and cuts such rows as it does any others.
"""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS
from qmoe.functional._quantize import quantize_rows

CACHE_DTYPES = (*FLOATS, torch.int8)
_SCALE_BYTES = 4


def cached_width(dim: int, dtype: torch.dtype) -> int:
    """The elements of `dtype` that a cache takes for a head of `dim` channels."""
    return dim + _SCALE_BYTES if dtype == torch.int8 else dim


def to_cached(x: Tensor, dtype: torch.dtype, *, keys: bool) -> Tensor:
    """Keys or values ``[..., D]`` as a cache of `dtype` stores them."""
    if dtype != torch.int8:
        return x.to(dtype)
    if not x.shape[-1]:  # the values of a layer that keeps only keys
        return x.new_zeros((*x.shape[:-1], _SCALE_BYTES), dtype=dtype)
    x = x.detach().float()
    codes, scale = quantize_rows(_hadamard(x) if keys else x)
    scale_bytes = scale.flatten().view(torch.int8).view(*scale.shape, _SCALE_BYTES)
    return torch.cat([codes, scale_bytes], -1)


def from_cached(rows: Tensor, *, keys: bool) -> Tensor:
    """The floats that rows of a cache stand for."""
    if rows.dtype != torch.int8:
        return rows
    scale = rows[..., -_SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    x = rows[..., :-_SCALE_BYTES] * scale.view(torch.float32)
    return _hadamard(x) if keys else x


def _hadamard(x: Tensor) -> Tensor:
    """Mix the channels, in runs of the largest power of two that divides their number.

    Keys have a few large channels, which would set the scale for all. This spreads them out. It is
    its own inverse and keeps dot products, so a kernel mixes the query and leaves the keys mixed.
    """
    dim, matrix = x.shape[-1], x.new_ones(1, 1)
    while dim % (2 * len(matrix)) == 0 and len(matrix) < dim:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    x = x * len(matrix) ** -0.5  # first, or the sums could overflow under fp16 autocast
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2).float()
