"""Dense and grouped linear maps. Up to three matrices that share an input share a launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import Weight
from qmoe.kernels._arguments import SPAN
from qmoe.kernels.triton._groups import find_tile, most_tiles
from qmoe.kernels.triton._inputs import Rows, encode, rounded, row_peak
from qmoe.kernels.triton._launch import await_inputs, dense, depth_of, launch
from qmoe.kernels.triton._numbers import activate, nan_where
from qmoe.kernels.triton.fast._product import product
from qmoe.kernels.triton.fast._tiles import dense_tile, grouped_rows, grouped_tile, tile_for_widths
from qmoe.kernels.triton.fast._weights import (
    Form,
    Matrices,
    matrices_of,
    planes_of,
    row_scale,
    word_pointers,
)

MOST_TOGETHER = 3
_MATVEC_OUTPUTS, _MATVEC_WORDS = 8, 512


class Projection(NamedTuple):
    out: Tensor
    weight: Weight
    bias: Tensor | None


class _Target(NamedTuple):
    """A projection as a kernel takes it."""

    out: Any
    width: int
    codes: Tensor
    scale: Tensor | None
    offset: Tensor | None
    row_scale: Tensor | None
    bias: Tensor | None


def _targets(projections: Sequence[Projection], outputs: int) -> tuple[list[_Target], int]:
    """Always three, so that one compiled kernel serves any number. Also their tiles, across."""
    targets = [_Target(y, y.shape[-1], *matrices_of(w, bias)) for y, w, bias in projections]
    targets += [targets[0]._replace(width=0)] * (MOST_TOGETHER - len(targets))
    return targets, sum(ceil_div(target.width, outputs) for target in targets)


def matvec(projections: Sequence[Projection], x: Tensor, form: Form) -> None:
    """One token, without the tensor cores. `form` is a decoded one; `x` is rounded on the way."""
    (first, *others), across = _targets(projections, _MATVEC_OUTPUTS)
    sizes = x.shape[-1] // SPAN, form, _MATVEC_OUTPUTS, _MATVEC_WORDS * form.planes
    launch(_matvec, (across,), x.contiguous(), first, *others, *sizes)


def matmul(
    projections: Sequence[Projection],
    x: Tensor,
    form: Form,
    ends: Tensor | None = None,
    activation: str | None = None,
    rows: Rows | None = None,
) -> None:
    """`rows` is `x` in ``form.encoding``, if that has been made already."""
    count = x.numel() // x.shape[-1]
    if ends is None:
        groups, tile = 1, dense_tile(count, form, x.device)
    else:
        groups = len(ends)
        tile = grouped_tile(grouped_rows(count / groups, form, x.device), form, x.device)
    tile = tile_for_widths(tile, [p.out.shape[-1] for p in projections], form, x.device)
    tiles = ceil_div(count, tile.rows) if ends is None else most_tiles(count, groups, tile.rows)
    rows, (targets, across) = rows or encode(x, form.encoding), _targets(projections, tile.outputs)
    arguments = *targets, dense(ends), count, across, x.shape[-1] // SPAN, form, tile, groups
    options = tile.options | ({"maxnreg": 255} if tile.rows == 8 else {})  # or else ptxas spills
    launch(_matmul, (tiles * across,), *rows, *arguments, activation, **options)


@triton.jit
def _one_of(which: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.where(which == 0, a, tl.where(which == 1, b, c))


@triton.jit
def _find_target(
    tile: tl.tensor, a: _Target, b: _Target, c: _Target, OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tiles of the three lie side by side. Returns this one's target, and its columns there."""
    second = (a.width + OUTPUTS - 1) // OUTPUTS
    third = second + (b.width + OUTPUTS - 1) // OUTPUTS
    which = (tile >= second).to(tl.int32) + (tile >= third).to(tl.int32)
    column = (tile - _one_of(which, 0, second, third)) * OUTPUTS + tl.arange(0, OUTPUTS)
    out, width = _one_of(which, a.out, b.out, c.out), _one_of(which, a.width, b.width, c.width)
    return which, out, width, column


@triton.jit(do_not_specialize=["count", "across", "spans"])
def _matmul(
    x: tl.tensor,
    x_scale: tl.tensor,
    a: _Target,
    b: _Target,
    c: _Target,
    ends: tl.tensor,
    count: tl.tensor,
    across: tl.tensor,
    spans: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    await_inputs()
    tile = (tl.program_id(0) // across).to(tl.int64)
    g, first, stop, bad = find_tile(ends, count, tile, GROUPS, T.rows)
    if first >= stop:
        return
    which, out, width, column = _find_target(tl.program_id(0) % across, a, b, c, T.outputs)
    w = Matrices(
        _one_of(which, a.codes, b.codes, c.codes),
        None if a.scale is None else _one_of(which, a.scale, b.scale, c.scale),
        None if a.offset is None else _one_of(which, a.offset, b.offset, c.offset),
        None if a.row_scale is None else _one_of(which, a.row_scale, b.row_scale, c.row_scale),
        None if a.bias is None else _one_of(which, a.bias, b.bias, c.bias),
    )
    if ends is not None:
        # Rows of no group take a short way through the loop. A second store would spill addresses.
        blank, spans, g = g >= GROUPS, tl.where(g < GROUPS, spans, 0), tl.minimum(g, GROUPS - 1)
    # What hangs over an edge repeats the last row, so that the loop needs no mask for it.
    m = tl.minimum(first + tl.arange(0, T.rows), stop - 1)
    n, real = g * width + tl.minimum(column, width - 1), tl.minimum(stop - first, T.rows)
    y = product(Rows(x, x_scale), m, w, n, spans, W, T.step, first, real.to(tl.int32))
    y = activate(y, ACTIVATION)
    if ends is not None:
        y = tl.where(blank, nan_where(bad, tl.zeros(y.shape, tl.float32)), y)
    lane = tl.arange(0, T.rows)[:, None]
    at, mask = out + first * width + column[None, :], (lane < real) & (column < width)[None, :]
    tl.store(at + lane.to(tl.int64) * width, tl.trans(y.to(out.dtype.element_ty)), mask)


@triton.jit
def _in_planes(values: tl.tensor, PLANES: tl.constexpr) -> tuple[tl.tensor, ...]:
    WORDS: tl.constexpr = values.shape[1] // PLANES
    if PLANES == 4:
        even, odd = tl.split(tl.reshape(values, (1, WORDS, 2, 2)))
        planes = tl.split(even)[0], tl.split(odd)[0], tl.split(even)[1], tl.split(odd)[1]
    elif PLANES == 2:
        planes = tl.split(tl.reshape(values, (1, WORDS, 2)))
    else:
        planes = (values,)  # type: ignore[assignment]
    return planes


@triton.jit(do_not_specialize=["spans"])
def _matvec(
    x: tl.tensor,
    a: _Target,
    b: _Target,
    c: _Target,
    spans: tl.tensor,
    W: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    await_inputs()
    WORDS: tl.constexpr = STEP // W.planes
    which, out, width, column = _find_target(tl.program_id(0), a, b, c, OUTPUTS)
    w = Matrices(
        _one_of(which, a.codes, b.codes, c.codes),
        None if a.scale is None else _one_of(which, a.scale, b.scale, c.scale),
        None if a.offset is None else _one_of(which, a.offset, b.offset, c.offset),
        None if a.row_scale is None else _one_of(which, a.row_scale, b.row_scale, c.row_scale),
        None if a.bias is None else _one_of(which, a.bias, b.bias, c.bias),
    )
    n, k = tl.minimum(column, width - 1).to(tl.int64), depth_of(spans, W)
    peak, sums = row_peak(x, k, W, STEP), tl.zeros((OUTPUTS, WORDS), tl.float32)
    for trip in tl.range(tl.cdiv(k, STEP), num_stages=3):
        i, channel = tl.arange(0, WORDS) + trip * WORDS, tl.arange(0, STEP)[None, :] + trip * STEP
        words = tl.load(word_pointers(w, n, i, k, W), (i < k // W.planes)[None, :], other=0)
        values = tl.load(x + channel, channel < k, other=0).to(tl.float32)
        inputs = _in_planes(rounded(values, peak, W), W.planes)
        planes = planes_of(words, w, n, trip, spans, W)
        for j in tl.static_range(W.planes):
            sums += planes[j].to(tl.float32) * inputs[j]
    total = tl.sum(sums, 1) * row_scale(w, n, W)
    if w.bias is not None:
        total += tl.load(w.bias + n).to(tl.float32)
    tl.store(out + column, total, column < width)
