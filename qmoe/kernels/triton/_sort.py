"""Sorting picks by expert, and the weighted sum that undoes it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._launch import await_inputs, block_for, dense, launch


def sort(out: tuple[Tensor, Tensor, Tensor], ids: Tensor, num_experts: int) -> None:
    """Each row's token, the group list, and each pick's row. A bad id counts as a skip."""
    picks = ids.numel()
    sizes = num_experts, max(ids.shape[-1], 1), 128 if picks <= 128 else 2048
    launch(_sort, (num_experts + 1,), *out, ids.contiguous(), picks, *sizes)


class Answers(NamedTuple):
    """The experts' answers, and how to mix them.

    Attributes:
        places: each pick's row, which counts only if it is below `limit`, and the last of `ends`.
        ids: instead, each pick's expert, which must be below `limit`. The rows are then in order.
    """

    rows: Tensor
    mixing: Tensor
    limit: int
    places: Tensor | None = None
    ends: Any = None
    groups: int | None = None
    ids: Tensor | None = None


def mix(
    out: Tensor, rows: Tensor, places: Tensor, mixing: Tensor, ends: Tensor | None = None
) -> None:
    """A pick counts only if its row exists, and lies in a group if there is a list of them."""
    groups = ends, None if ends is None else len(ends)
    mix_answers(
        out, Answers(rows.contiguous(), mixing.contiguous(), len(rows), dense(places), *groups)
    )


def mix_answers(out: Tensor, answers: Answers) -> None:
    width = answers.rows.shape[1]
    tokens = out.numel() // max(width, 1)
    block = block_for(width, 32, 256 if tokens <= 64 else 1024)
    grid = (tokens * ceil_div(width, block),)
    launch(_mix, grid, out, answers, width, answers.mixing.shape[-1], block)


@triton.jit
def load_ids(ids: tl.tensor, at: tl.tensor, picks: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """With `experts` for a skip, and one more beyond the end."""
    expert = tl.load(ids + at, at < picks, other=0)
    expert = tl.where((expert < 0) | (expert > experts), experts, expert).to(tl.int32)
    return tl.where(at < picks, expert, experts + 1)


@triton.jit
def first_row(
    ids: tl.tensor, picks: tl.tensor, e: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """How many picks have an expert below `e`."""
    lower, lanes = tl.zeros((BLOCK,), tl.int32), tl.arange(0, BLOCK).to(tl.int64)
    for start in range(0, picks, BLOCK):
        lower += (load_ids(ids, start + lanes, picks, experts) < e).to(tl.int32)
    return tl.sum(lower.to(tl.int64))


@triton.jit(do_not_specialize=["picks"])
def _sort(
    tokens: tl.tensor,
    ends: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    picks: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort with a program for each expert, which is stable and needs no atomics."""
    await_inputs()
    e, lanes = tl.program_id(0), tl.arange(0, BLOCK).to(tl.int64)
    row = first_row(ids, picks, e, EXPERTS, BLOCK)
    for start in range(0, picks, BLOCK):
        pick = start + lanes
        mine = load_ids(ids, pick, picks, EXPERTS) == e
        rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(places + pick, rows, mine)
        tl.store(tokens + rows, pick // TOP_K, mine)
        row += tl.sum(mine.to(tl.int32))
    tl.store(ends + e, row, e < EXPERTS)


@triton.jit
def mixed(
    a: Answers, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    """Some columns of a token's weighted sum, in fp32."""
    limit = a.limit if a.ends is None else tl.load(a.ends + a.groups - 1)
    total = tl.zeros(column.shape, tl.float32)
    for j in tl.range(TOP_K, loop_unroll_factor=8):
        pick = token * TOP_K + j
        index = tl.load((a.places if a.ids is None else a.ids) + pick).to(tl.int64)
        row, counts = index if a.ids is None else pick, (index >= 0) & (index < limit)
        share = tl.load(a.mixing + pick, counts, other=0).to(tl.float32)
        values = tl.load(a.rows + row * WIDTH + column, counts & (column < WIDTH), other=0)
        total += share * values.to(tl.float32)
    return total


@triton.jit
def _mix(
    out: tl.tensor, a: Answers, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    token, column = program // ACROSS, program % ACROSS * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token * WIDTH + column, mixed(a, token, column, WIDTH, TOP_K), column < WIDTH)
