"""``x @ W`` on the same decoding: the gradient of a packed weight's input."""

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import Weight
from qmoe.kernels._arguments import SPAN
from qmoe.kernels.triton._groups import find_tile, most_tiles
from qmoe.kernels.triton._launch import await_inputs, dense, depth_of, launch
from qmoe.kernels.triton._numbers import nan_where
from qmoe.kernels.triton.fast._tiles import transposed_tile
from qmoe.kernels.triton.fast._weights import Form, Matrices, matrices_of, planes_of, word_pointers


def transposed_matmul(
    out: Tensor, x: Tensor, weight: Weight, form: Form, ends: Tensor | None, first: int
) -> None:
    """``x @ W[g, first : first + x.shape[1]]``. `form` is a decoded one."""
    (count, length), (groups, height, k) = x.shape, weight.shape
    tile = transposed_tile(count / groups, x.device)
    tiles = ceil_div(count, tile.rows) if ends is None else most_tiles(count, groups, tile.rows)
    across = ceil_div(k, tile.outputs)
    tensors = out, x.contiguous(), matrices_of(weight), dense(ends)
    sizes = count, across, k // SPAN, height, first, length
    launch(_transposed, (tiles * across,), *tensors, *sizes, form, tile, groups, **tile.options)


@triton.jit(do_not_specialize=["count", "across", "spans", "height", "first_row"])
def _transposed(
    out: tl.tensor,
    x: tl.tensor,
    w: Matrices,
    ends: tl.tensor,
    count: tl.tensor,
    across: tl.tensor,
    spans: tl.tensor,
    height: tl.tensor,
    first_row: tl.tensor,
    length: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The sum runs over rows of codes, so here the planes go back into the channels' order."""
    await_inputs()
    WORDS: tl.constexpr = T.outputs // W.planes
    tile, part = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across
    g, first, stop, bad = find_tile(ends, count, tile, GROUPS, T.rows)
    if first >= stop:
        return
    m, i, k = first + tl.arange(0, T.rows), part * WORDS + tl.arange(0, WORDS), depth_of(spans, W)
    x_at, inside = x + tl.minimum(m, stop - 1)[:, None] * length, (i < k // W.planes)[None, :]
    total = tl.zeros((T.rows, T.outputs), tl.float32)
    for start in range(0, tl.where(g < GROUPS, length, 0), T.step):
        j = start + tl.arange(0, T.step)
        n = g * height + first_row + tl.minimum(j, length - 1)
        words = tl.load(word_pointers(w, n, i, k, W), inside, other=0)
        values = _interleaved(planes_of(words, w, n, part, spans, W, True), W.planes)
        total = tl.dot(tl.load(x_at + j[None, :], (j < length)[None, :], other=0.0), values, total)
    column = (part * T.outputs + tl.arange(0, T.outputs))[None, :]
    mask = (m < stop)[:, None] & (column < k)
    tl.store(out + m[:, None] * k + column, nan_where(bad, total), mask)


@triton.jit
def _interleaved(p: tl.tuple, PLANES: tl.constexpr) -> tl.tensor:
    if PLANES == 1:
        values = p[0]
    elif PLANES == 2:
        values = tl.interleave(p[0], p[1])
    else:
        values = tl.interleave(tl.interleave(p[0], p[2]), tl.interleave(p[1], p[3]))
    return values
