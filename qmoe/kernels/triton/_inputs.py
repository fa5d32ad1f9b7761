"""Activations in the form that meets a weight on the tensor cores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import BLOCK
from qmoe.kernels.triton._launch import launch
from qmoe.kernels.triton._numbers import int8_scales, nearest_int8, size_bits
from qmoe.kernels.triton._quantize import quantize


class Rows(NamedTuple):
    """``data * scale``: floats, or int8 codes."""

    data: Any  # a tensor here, and a pointer in a kernel
    scale: Tensor | None = None


def block_of(x: Rows) -> int:
    """How many channels share a scale; 0 for a whole row."""
    return 0 if x.scale is None or x.scale.ndim == 1 else BLOCK


def empty_blocks(like: Tensor, rows: int, k: int) -> Rows:
    scale = like.new_empty((rows, ceil_div(k, BLOCK)), dtype=torch.float32)
    return Rows(like.new_empty((rows, k), dtype=torch.int8), scale)


def prepare(x: Tensor, scaling: str | None) -> Rows:
    """`x`, contiguous floats ``[M, K]``, for a weight of this `int8_scaling`."""
    rows, k = x.shape
    if scaling == "block":
        return _in_blocks(empty_blocks(x, rows, k), x)
    if scaling == "token":
        out = torch.empty_like(x, dtype=torch.int8), x.new_empty(rows, dtype=torch.float32)
        quantize(out, x)
        return Rows(*out)
    return Rows(x)


def _in_blocks(out: Rows, x: Tensor) -> Rows:
    rows, k = x.shape
    size = block_of(out)
    count, each = rows * ceil_div(k, size), 1024 // size
    launch(_encode, (ceil_div(count, each),), x, out, count, K=k, SIZE=size, EACH=each)
    return out


@triton.jit
def int8_blocks(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Codes, and a scale for each run along the last dimension."""
    multiplier, scale = int8_scales(tl.max(size_bits(values), -1), 127)
    return nearest_int8(values * tl.expand_dims(multiplier, -1), 127), scale


@triton.jit(do_not_specialize=["count"])
def _encode(
    x: tl.tensor,
    out: Rows,
    count: tl.tensor,
    K: tl.constexpr,
    SIZE: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (K + SIZE - 1) // SIZE
    block = tl.program_id(0).to(tl.int64) * EACH + tl.arange(0, EACH)
    k = (block % BLOCKS * SIZE)[:, None] + tl.arange(0, SIZE)[None, :]
    at, mask = (block // BLOCKS * K)[:, None] + k, (block < count)[:, None] & (k < K)
    values = tl.load(x + at, mask, other=0).to(tl.float32)
    codes, scale = int8_blocks(values)
    tl.store(out.data + at, codes, mask)
    tl.store(out.scale + block, scale, block < count)
