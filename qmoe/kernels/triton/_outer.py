"""Each group's ``a.T @ b`` in fp32: the gradient of a weight."""

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels.triton._groups import entry, group_bounds
from qmoe.kernels.triton._launch import await_inputs, dense, launch
from qmoe.kernels.triton._numbers import dot, nan_where


def outer(out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None, accumulate: bool) -> None:
    groups, n, k = out.shape
    side = 128 if a.element_size() == b.element_size() == 2 else 64
    grid = (groups * ceil_div(n, side) * ceil_div(k, side),)
    tensors = dense(a), dense(b), dense(ends)
    launch(
        _outer, grid, out, *tensors, len(a), groups, n, k, side, accumulate, num_warps=side // 16
    )


@triton.jit(do_not_specialize=["count"])
def _outer(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    GROUPS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """A tile has one owner, so the sums need no atomics and repeat to the bit."""
    await_inputs()
    DOWN: tl.constexpr = (N + SIDE - 1) // SIDE
    ACROSS: tl.constexpr = (K + SIDE - 1) // SIDE
    program = tl.program_id(0).to(tl.int64)
    g = program // (DOWN * ACROSS)
    n = (program // ACROSS % DOWN * SIDE + tl.arange(0, SIDE))[:, None]
    k = (program % ACROSS * SIDE + tl.arange(0, SIDE))[None, :]
    first, stop, bad = g * 0, count.to(tl.int64), g < 0
    if ends is not None:
        starts, stops, bad = group_bounds(ends, count, GROUPS)
        first, stop = entry(starts, g), entry(stops, g)

    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(tl.cdiv(stop - first, 32).to(tl.int32)):
        m = first + step * 32 + tl.arange(0, 32)
        left = tl.load(a + m[None, :] * N + n, (m < stop)[None, :] & (n < N), other=0)
        right = tl.load(b + m[:, None] * K + k, (m < stop)[:, None] & (k < K), other=0)
        total = dot(left, right, total)
    at, mask = out + (g * N + n) * K + k, (n < N) & (k < K)
    if ACCUMULATE:
        total += tl.load(at, mask)
    tl.store(at, nan_where(bad, total), mask)
