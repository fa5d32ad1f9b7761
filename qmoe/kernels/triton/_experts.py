"""The expert pass: sort; gate and up with activation and requantization; down; the weighted sum."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe.formats import BLOCK, Weight, maps_input
from qmoe.kernels._arguments import int8_scaling
from qmoe.kernels.triton._groups import find_tile
from qmoe.kernels.triton._inputs import Rows, empty_blocks, int8_blocks, prepare
from qmoe.kernels.triton._launch import dense, launch
from qmoe.kernels.triton._linear import multiply
from qmoe.kernels.triton._numbers import activate, swiglu
from qmoe.kernels.triton._product import product
from qmoe.kernels.triton._quantize import Clamp
from qmoe.kernels.triton._sort import mix, sort
from qmoe.kernels.triton._tiles import choose_tile
from qmoe.kernels.triton._weights import Stack, describe

_BLOCK = tl.constexpr(BLOCK)


def experts(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    mixing: Tensor,
    gate_up: Weight,
    down: Weight,
    biases: tuple[Tensor | None, Tensor | None],
    activation: str,
    gated: bool,
    clamp: Sequence[float],
) -> None:
    assert not any(map(maps_input, (gate_up, down))), "these go step by step"
    hidden, picks, scaling = x.shape[-1], ids.numel(), int8_scaling(down)
    w, form = describe(gate_up)
    inner = form.n // (1 + gated)
    tokens, ends, places = (
        x.new_empty(shape, dtype=torch.int64) for shape in (picks, form.count, ids.shape)
    )
    sort((tokens, ends, places), ids, form.count)

    # fp16 could overflow between the steps, and nothing is rounded on its way to int8.
    between = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    if fused := scaling == "block":
        h = empty_blocks(x, picks, inner)
    else:
        h = Rows(x.new_empty((picks, inner), dtype=torch.float32 if scaling else between))
    rows = prepare(x.reshape(-1, hidden).contiguous(), int8_scaling(gate_up))
    tile = choose_tile(rows, w, form, picks, least_outputs=2 * BLOCK if fused else 16)
    arguments = h.scale, rows, tokens, w, dense(biases[0]), ends, picks, form, tile
    steps = activation, gated, Clamp(*clamp)
    launch(_gate_up, tile.grid(picks, form.count), h.data, *arguments, *steps, **tile.options)

    w, form = describe(down)
    h = h if fused else prepare(h.data, scaling)
    answers = x.new_empty((picks, hidden), dtype=between)
    multiply(answers, h, w, form, choose_tile(h, w, form, picks), ends, biases[1])
    mix(out, answers, places, mixing, used=ends[-1:])


@triton.jit(do_not_specialize=["count"])
def _gate_up(
    out: tl.tensor,
    out_scale: tl.tensor,
    x: Rows,
    tokens: tl.tensor,
    w: Stack,
    bias: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
) -> None:
    """A tile takes gate's and up's rows in turn, so that one product gives both operands."""
    PARTS: tl.constexpr = 2 if GATED else 1
    INNER: tl.constexpr = W.n // PARTS
    COLUMNS: tl.constexpr = T.outputs // PARTS
    ACROSS: tl.constexpr = (INNER + COLUMNS - 1) // COLUMNS
    program = tl.program_id(0).to(tl.int64)
    g, first, stop, _ = find_tile(ends, count, program // ACROSS, W.count, T.rows)
    if first >= stop or g >= W.count:
        return
    m, start = first + tl.arange(0, T.rows), program % ACROSS * COLUMNS
    lane = tl.arange(0, T.outputs)
    n = tl.minimum(start + lane // PARTS, INNER - 1) + lane % PARTS * INNER
    both = product(x, tl.load(tokens + tl.minimum(m, stop - 1)), w, bias, g, n, W, T)
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(both), (T.rows, COLUMNS, 2)))
        h = swiglu(gate, up, CLAMP) if ACTIVATION == "silu" else activate(gate, ACTIVATION) * up
    else:
        h = activate(tl.trans(both), ACTIVATION)

    column, mine = (start + tl.arange(0, COLUMNS))[None, :], (m < stop)[:, None]
    h = tl.where(column < INNER, h, 0.0)
    if out_scale is not None:
        BLOCKS: tl.constexpr = (INNER + _BLOCK - 1) // _BLOCK
        codes, scale = int8_blocks(tl.reshape(h, (T.rows, COLUMNS // _BLOCK, _BLOCK)))
        block = (start // _BLOCK + tl.arange(0, COLUMNS // _BLOCK))[None, :]
        tl.store(out_scale + m[:, None] * BLOCKS + block, scale, mine & (block < BLOCKS))
        h = tl.reshape(codes, (T.rows, COLUMNS))
    tl.store(out + m[:, None] * INNER + column, h, mine & (column < INNER))
