"""The expert pass: sort; gate and up with activation and requantization; down; the weighted sum."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe.formats import BLOCK, Weight, maps_input
from qmoe.kernels.triton._groups import find_tile
from qmoe.kernels.triton._inputs import (
    Encoding,
    Rows,
    empty_rows,
    encode,
    general_encoding,
    store_rows,
)
from qmoe.kernels.triton._launch import await_inputs, dense, launch, scratch
from qmoe.kernels.triton._linear import multiply
from qmoe.kernels.triton._numbers import Activation, activation_of, between_projections
from qmoe.kernels.triton._product import product
from qmoe.kernels.triton._sort import mix, mix_answers, sort
from qmoe.kernels.triton._tiles import choose_tile
from qmoe.kernels.triton._weights import Stack, describe
from qmoe.kernels.triton.fast import answer, empty_answers, network_of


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
    steps = activation_of(activation, gated, clamp)
    if (network := network_of(x, gate_up, down, biases, steps)) is None:
        return _general(out, x, ids, mixing, gate_up, down, biases, steps)
    answers = empty_answers(x, ids, mixing, network)
    answer(answers, encode(x, network.forms[0].encoding), network)
    return mix_answers(out, answers)


def _general(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    mixing: Tensor,
    gate_up: Weight,
    down: Weight,
    biases: tuple[Tensor | None, Tensor | None],
    activation: Activation,
) -> None:
    (w, form), picks, inner = describe(gate_up), ids.numel(), down.shape[-1]
    tokens, ends, places = (
        scratch(x, shape, torch.int64) for shape in ([picks], [form.count], ids.shape)
    )
    sort((tokens, ends, places), ids, form.count)

    # fp16 could overflow between the steps, and nothing is rounded on its way to 8 bits.
    narrow, wanted = x.dtype == torch.bfloat16, general_encoding(down)
    floats = Encoding(1, "bf16" if narrow and wanted.is_plain else "fp32", "none", wanted.rest)
    encoding = wanted if (fused := wanted.rounding == "block") else floats
    h, rows = empty_rows(x, picks, inner, encoding), encode(x, general_encoding(gate_up))
    tile = choose_tile(rows, w, form, picks, least_outputs=2 * BLOCK if fused else 16)
    arguments = rows, tokens, w, dense(biases[0]), ends, picks, form, tile, encoding, activation
    launch(_gate_up, tile.grid(picks, form.count), *h, *arguments, **tile.options)

    w, form = describe(down)
    h = h if fused else encode(h.data, wanted)
    answers = scratch(x, (picks, x.shape[-1]), torch.bfloat16 if narrow else torch.float32)
    multiply(answers, h, w, form, choose_tile(h, w, form, picks), ends, biases[1])
    mix(out, answers, places, mixing, ends=ends)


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
    H: tl.constexpr,
    A: tl.constexpr,
) -> None:
    """A tile takes gate's and up's rows in turn, so that one product gives both operands."""
    await_inputs()
    PARTS: tl.constexpr = 2 if A.gated else 1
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
    store_rows(
        Rows(out, out_scale), m, m < stop, start, between_projections(both, A), None, INNER, H
    )
