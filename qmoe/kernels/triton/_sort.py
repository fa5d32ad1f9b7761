"""Sorting picks by expert, and the weighted sum that undoes it."""

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._launch import block_for, launch


def sort(out: tuple[Tensor, Tensor, Tensor], ids: Tensor, num_experts: int) -> None:
    """Each row's token, the group list, and each pick's row. A bad id counts as a skip."""
    picks = ids.numel()
    sizes = num_experts, max(ids.shape[-1], 1), 128 if picks <= 128 else 2048
    launch(_sort, (num_experts + 1,), *out, ids.contiguous(), picks, *sizes)


def mix(
    out: Tensor, rows: Tensor, places: Tensor, mixing: Tensor, used: Tensor | None = None
) -> None:
    """A pick counts only if its row exists, and is below ``used[0]`` if that is given."""
    width = rows.shape[1]
    block = block_for(width, 32, 1024)
    grid = (out.numel() // max(width, 1) * ceil_div(width, block),)
    tensors = rows.contiguous(), places.contiguous(), mixing.contiguous(), used
    launch(_mix, grid, out, *tensors, len(rows), WIDTH=width, TOP_K=places.shape[-1], BLOCK=block)


@triton.jit
def _load_ids(ids: tl.tensor, at: tl.tensor, picks: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """With `EXPERTS` for a skip, and one more beyond the end."""
    expert = tl.load(ids + at, at < picks, other=0)
    expert = tl.where((expert < 0) | (expert > EXPERTS), EXPERTS, expert).to(tl.int32)
    return tl.where(at < picks, expert, EXPERTS + 1)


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
    e, lanes = tl.program_id(0), tl.arange(0, BLOCK).to(tl.int64)
    lower = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, picks, BLOCK):
        lower += (_load_ids(ids, start + lanes, picks, EXPERTS) < e).to(tl.int32)
    row = tl.sum(lower.to(tl.int64))
    for start in range(0, picks, BLOCK):
        pick = start + lanes
        mine = _load_ids(ids, pick, picks, EXPERTS) == e
        rows = row + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(places + pick, rows, mine)
        tl.store(tokens + rows, pick // TOP_K, mine)
        row += tl.sum(mine.to(tl.int32))
    tl.store(ends + e, row, e < EXPERTS)


@triton.jit(do_not_specialize=["count"])
def _mix(
    out: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    mixing: tl.tensor,
    used: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    token, column = program // ACROSS, program % ACROSS * BLOCK + tl.arange(0, BLOCK)
    limit = count if used is None else tl.load(used)
    total = tl.zeros((BLOCK,), tl.float32)
    for j in tl.range(TOP_K, loop_unroll_factor=8):
        row = tl.load(places + token * TOP_K + j).to(tl.int64)
        counts = (row >= 0) & (row < limit)
        share = tl.load(mixing + token * TOP_K + j, counts, other=0).to(tl.float32)
        values = tl.load(rows + row * WIDTH + column, counts & (column < WIDTH), other=0)
        total += share * values.to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
