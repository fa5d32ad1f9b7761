"""The loop under the fast matmuls: one tile of ``W @ x.T``."""

import triton
import triton.language as tl

from qmoe.kernels.triton._inputs import Rows
from qmoe.kernels.triton._launch import CHANNELS_A_SPAN, depth_of
from qmoe.kernels.triton.fast._weights import (
    Matrices,
    group_count,
    planes_of,
    row_scale,
    word_pointers,
)


@triton.jit
def _load(at: tl.tensor, inside: tl.tensor, RAGGED: tl.constexpr) -> tl.tensor:
    return tl.load(at, inside, other=0.0) if RAGGED else tl.load(at)


@triton.jit
def product(
    x: Rows,
    m: tl.tensor,
    w: Matrices,
    n: tl.tensor,
    spans: tl.tensor,
    W: tl.constexpr,
    STEP: tl.constexpr,
    first: tl.tensor = None,
    real: tl.tensor = None,
) -> tl.tensor:
    """fp32 ``W[n] @ x[m].T + bias[n]``. The int64 indices are in range; `n` spans the stack.

    Args:
        first, real: `m` begins with so many rows from `first` on, and the rest do not matter.
            Their scales then take one address, where one each could spill.
    """
    WORDS: tl.constexpr = STEP // W.planes
    RAGGED: tl.constexpr = W.rest % STEP != 0
    i, k = tl.arange(0, WORDS), depth_of(spans, W)
    plane, trips = k // W.planes, spans * (CHANNELS_A_SPAN // STEP) + (W.rest + STEP - 1) // STEP
    w_at, x_at = word_pointers(w, n, i, k, W), x.data + m[None, :] * k + i[:, None]
    total = tl.zeros((n.shape[0], m.shape[0]), tl.int32 if W.operand == "int8" else tl.float32)
    for trip in range(trips):
        inside = i < plane - trip * WORDS
        planes = planes_of(_load(w_at, inside[None, :], RAGGED), w, n, trip, spans, W)
        if W.operand == "fp8":  # a step is a block of the activations
            factor = tl.load(x.scale + m * trips + trip)[None, :]
            if W.group > 0:
                group = n * group_count(spans, W) + trip // (W.group // STEP)
                factor *= tl.load(w.scale + group).to(tl.float32)[:, None]
            total += tl.dot(planes[0], _load(x_at, inside[:, None], RAGGED)) * factor
        else:
            for j in tl.static_range(W.planes):
                columns = _load(x_at + j * plane, inside[:, None], RAGGED)
                total = tl.dot(planes[j], columns, total, out_dtype=total.dtype)
        w_at, x_at = w_at + WORDS, x_at + WORDS
    y = total.to(tl.float32) * row_scale(w, n, W)[:, None]
    if W.operand == "int8" and first is not None:
        lane = tl.arange(0, m.shape[0])
        y *= tl.load(x.scale + first + lane, lane < real, other=0.0)[None, :]
    elif W.operand == "int8":
        y *= tl.load(x.scale + m)[None, :]
    if w.bias is not None:
        y += tl.load(w.bias + n).to(tl.float32)[:, None]
    return y
