"""The lightning indexer: a kernel scores the keys, and torch picks the best."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels._arguments import SequenceLayout
from qmoe.kernels.triton._launch import Constants, as_bytes, await_inputs, block_for, dense, launch
from qmoe.kernels.triton._numbers import INFINITY, LOWEST_RANK, decode, dot, rank
from qmoe.kernels.triton._sequences import Sequences, describe_sequences, key_rows, locate

_RANKS_AT_ONCE = 1 << 25  # 256 MB
_CODINGS = {torch.float8_e4m3fn: "fp8", torch.uint8: "hif8"}


@dataclass(frozen=True)
class Shape(Constants):
    heads: int
    dim: int
    query_coding: str
    key_coding: str
    round_fp16: bool
    key_block: int
    head_block: int
    step: int


def indexer(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    factors: Sequence[Tensor | None],
    layout: SequenceLayout,
    round_fp16: bool,
) -> None:
    sequences, (heads, dim) = describe_sequences(query, key, layout), query.shape[-2:]
    codings = (_CODINGS.get(t.dtype, "plain") for t in (query, key))
    key_block, step = (128, 128) if key.dtype == torch.int8 else (64, 128 // key.element_size())
    blocks = key_block, block_for(heads, 16, 64), block_for(dim, 32, step)
    shape = Shape(heads, dim, next(codings), next(codings), round_fp16, *blocks)
    tensors = dense(as_bytes(query)), dense(as_bytes(key)), *map(dense, factors)

    top_k = out.shape[-1]
    width = ceil_div(max(sequences.room, 1), shape.key_block) * shape.key_block
    out, each = out.view(-1, top_k), max(1, _RANKS_AT_ONCE // width)
    if top_k > width:
        out, top_k = out.fill_(-1)[:, :width], width
    for first in range(0, len(out), each):
        part = out[first : first + each]
        ranks = out.new_empty((len(part), width), dtype=torch.int64)
        grid = (ranks.numel() // shape.key_block,)
        launch(_score, grid, ranks, *tensors, sequences, first, width, shape, num_stages=2)
        part.copy_(ranks.topk(top_k).values.bitwise_not_().bitwise_left_shift_(32) >> 32)


@triton.jit
def _operand(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Hopper's own E4M3 sums are too coarse to rank by, and both small floats are exact in bf16."""
    return codes if CODING == "plain" else decode(codes, CODING).to(tl.bfloat16)


@triton.jit(do_not_specialize=["first_query"])
def _score(
    ranks: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    weights: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    s: Sequences,
    first_query: tl.tensor,
    width: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs()
    SUMS: tl.constexpr = tl.int32 if key.dtype.element_ty == tl.int8 else tl.float32
    place, lanes = tl.program_id(0).to(tl.int64) * S.key_block, tl.arange(0, S.key_block)
    row, j = first_query + place // width, place % width + lanes
    first, visible, _ = locate(s, row)
    if place % width >= visible:
        tl.store(ranks + place + lanes, tl.full((S.key_block,), LOWEST_RANK, tl.int64))
        return
    rows, found = key_rows(s, first, j, j < visible)

    scores = tl.zeros((S.key_block,), tl.float32)
    for head in range(0, S.heads, S.head_block):
        h = head + tl.arange(0, S.head_block)[None, :]
        at, real = row * S.heads + h, h < S.heads
        dots = tl.zeros((S.key_block, S.head_block), SUMS)
        for start in range(0, S.dim, S.step):
            d = start + tl.arange(0, S.step)
            mask = found[:, None] & (d < S.dim)[None, :]
            k = tl.load(key + rows[:, None] * S.dim + d[None, :], mask, other=0)
            q = tl.load(query + at * S.dim + d[:, None], real & (d < S.dim)[:, None], other=0)
            dots = dot(_operand(k, S.key_coding), _operand(q, S.query_coding), dots)
        products = tl.where(dots < 0, 0, dots).to(tl.float32)
        factor = tl.load(weights + at, real, other=0).to(tl.float32)
        if query_scale is not None:
            factor *= tl.load(query_scale + at, real, other=0).to(tl.float32)
        if S.round_fp16:
            products = (products * (1 / 1024)).to(tl.float16).to(tl.float32)
            factor = factor.to(tl.float16).to(tl.float32)
        scores += tl.sum(tl.where(real, products * factor, 0.0), 1)
    if key_scale is not None:
        scores *= tl.load(key_scale + rows, found, other=0).to(tl.float32)
    # A key in a bad block comes first, so that attention meets it and gives NaN.
    order = rank(tl.where(found, scores, INFINITY), j, False)
    tl.store(ranks + place + lanes, tl.where(j < visible, order, LOWEST_RANK))
