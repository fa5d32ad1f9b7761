"""Writing tokens into a paged cache."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe.kernels.triton._launch import await_inputs, block_for, dense, launch

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def write_paged(
    caches: Sequence[Tensor],
    values: Sequence[Tensor],
    table: Tensor,
    starts: Tensor,
    lengths: Tensor | None,
) -> None:
    """A token without a place is dropped. Attention then finds no block for it either."""
    for cache, value in zip(caches, values, strict=True):
        (count, size), (batch, length) = cache.shape[:2], value.shape[:2]
        word, width = _WORDS[cache.element_size()], math.prod(cache.shape[2:])
        target = cache.contiguous()
        tensors = dense(value.to(cache.dtype).view(word)), *map(dense, (table, starts, lengths))
        sizes = length, count, size, table.shape[1], width, block_for(width, 32, 1024)
        launch(_write, (batch * length,), target.view(word), *tensors, *sizes)
        if target is not cache:
            cache.copy_(target)


@triton.jit(do_not_specialize=["length", "count", "size", "span"])
def _write(
    cache: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    length: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    span: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    b, i = token // length, token % length
    position = tl.load(starts + b) + i
    placed = (position >= i) & (position // size < span)
    if lengths is not None:
        placed &= i < tl.load(lengths + b)
    block = tl.load(table + b * span + position // size, placed, other=-1).to(tl.int64)
    at = cache + (block * size + position % size) * WIDTH
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        mask = (block >= 0) & (block < count) & (column < WIDTH)
        tl.store(at + column, tl.load(values + token * WIDTH + column, mask), mask)
