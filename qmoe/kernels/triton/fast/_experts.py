"""The two matmuls of the expert pass. They leave an answer for each pick, in the picks' order."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import Weight
from qmoe.kernels._arguments import SPAN, sorts_picks
from qmoe.kernels.triton._inputs import Encoding, Rows, empty_rows, encode, store_rows
from qmoe.kernels.triton._launch import await_inputs, depth_of, launch, scratch
from qmoe.kernels.triton._numbers import Activation, between_projections
from qmoe.kernels.triton._sort import Answers, first_row, load_ids
from qmoe.kernels.triton.fast._product import product
from qmoe.kernels.triton.fast._tiles import grouped_rows, grouped_tile
from qmoe.kernels.triton.fast._weights import Form, Matrices, form_of, matrices_of


@dataclass(frozen=True)
class Network:
    """The experts, once both matmuls are known to be fast ones."""

    forms: tuple[Form, Form]
    gate_up: Matrices
    down: Matrices
    inner: int
    activation: Activation


class Schedule(NamedTuple):
    """Where a program finds its expert and its picks.

    Attributes:
        tiles: for each tile its expert, its first row and that expert's end. Without `picks`
            nothing was sorted: these are the ids, and each pick is a tile.
        picks: each sorted row's pick.
    """

    tiles: Tensor
    picks: Tensor | None


def network_of(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    biases: tuple[Tensor | None, Tensor | None],
    activation: Activation,
) -> Network | None:
    first, second = form_of(x, gate_up), form_of(x, down)
    if first is None or second is None:
        return None
    stacks = matrices_of(gate_up, biases[0]), matrices_of(down, biases[1])
    return Network((first, second), *stacks, down.shape[-1], activation)


def empty_answers(x: Tensor, ids: Tensor, mixing: Tensor, network: Network) -> Answers:
    rows = scratch(x, (ids.numel(), x.shape[-1]), torch.bfloat16)
    return Answers(rows, mixing.contiguous(), len(network.down.codes), ids=ids.contiguous())


def answer(result: Answers, x: Rows, network: Network) -> None:
    """Fill the rows of all picks that are not skipped. `x` is in the first form's encoding."""
    answers, ids, experts = result.rows, result.ids, result.limit
    assert ids is not None
    (count, hidden), device = answers.shape, answers.device
    top_k, inner, (first, second) = ids.shape[-1], network.inner, network.forms
    if sorting := sorts_picks(count, top_k, experts):
        rows = min(grouped_rows(count / experts, form, device) for form in network.forms)
        slots = count // rows + experts + 1
        schedule = Schedule(*(scratch(ids, [size], torch.int32) for size in (3 * slots, count)))
        block = 128 if count <= 128 else 1024 if count <= 1024 else 4096
        options = {"num_warps": 16 if block > 1024 else 4}
        launch(_sort, (experts + 1,), *schedule, ids, count, rows, experts, block, **options)
    else:
        rows, slots, schedule = 8, count, Schedule(ids, None)

    # A tile can round its own columns only if no scale spans more of them.
    fused = second.rounding in ("none", "block")
    encoding = second.encoding if fused else Encoding(1, "bf16", "none", second.rest)
    h, tile = (
        empty_rows(answers, count, inner, encoding),
        grouped_tile(rows, first, device, not sorting),
    )
    across = ceil_div(inner * (1 + network.activation.gated), tile.outputs)
    sizes = experts, across, hidden // SPAN, inner // SPAN
    constants = first, encoding, tile, network.activation, top_k
    arguments = h.data, x, network.gate_up, schedule, *sizes, *constants
    launch(_gate_up, (slots * across,), *arguments, **tile.options)

    h = h if fused else encode(h.data, second.encoding)
    tile = grouped_tile(rows, second, device, not sorting)
    across = ceil_div(hidden, tile.outputs)
    sizes = experts, across, inner // SPAN, hidden
    launch(
        _down,
        (slots * across,),
        answers,
        h,
        network.down,
        schedule,
        *sizes,
        second,
        tile,
        **tile.options,
    )


@triton.jit(do_not_specialize=["count", "rows", "experts"])
def _sort(
    tiles: tl.tensor,
    picks: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert, and one that empties the tiles left over by skipped picks.

    Expert `e` takes the tiles from ``first // rows + e`` on, so it needs no other's count.
    """
    await_inputs()
    e, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first = first_row(ids, count, e, experts, BLOCK).to(tl.int32)
    stop = first
    for start in range(0, count, BLOCK):
        mine = (load_ids(ids, start + lanes, count, experts) == e).to(tl.int32)
        tl.store(picks + stop + tl.cumsum(mine, 0) - 1, start + lanes, mine > 0)
        stop += tl.sum(mine)
    for t in range(stop // rows - first // rows + 1):
        slot = tiles + 3 * (first // rows + e + t)
        tl.store(slot, e)
        tl.store(slot + 1, first + t * rows)
        tl.store(slot + 2, tl.where(e < experts, stop, 0))


@triton.jit
def _find_tile(s: Schedule, slot: tl.tensor, experts: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its expert, its first row, and the expert's end, which is not above that if it is idle."""
    if s.picks is None:
        e, first = tl.load(s.tiles + slot), slot
        stop = tl.where((e >= 0) & (e < experts), slot + 1, 0)
    else:
        entry = s.tiles + 3 * slot
        e, first, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return e.to(tl.int64), first, stop


@triton.jit
def _rows_of(first: tl.tensor, stop: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows, and which are real. The others repeat the last."""
    row = first + tl.arange(0, ROWS)
    return tl.minimum(row, stop - 1).to(tl.int64), row < stop


@triton.jit(do_not_specialize=["experts", "across", "spans", "inner_spans"])
def _gate_up(
    out: tl.tensor,
    x: Rows,
    w: Matrices,
    s: Schedule,
    experts: tl.tensor,
    across: tl.tensor,
    spans: tl.tensor,
    inner_spans: tl.tensor,
    W: tl.constexpr,
    H: tl.constexpr,
    T: tl.constexpr,
    A: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """A tile takes gate's and up's rows in turn, and leaves its result encoded for `_down`."""
    await_inputs()
    PARTS: tl.constexpr = 2 if A.gated else 1
    e, first, stop = _find_tile(s, tl.program_id(0) // across, experts)
    if first >= stop:
        return
    row, real = _rows_of(first, stop, T.rows)
    pick = row.to(tl.int32) if s.picks is None else tl.load(s.picks + row)
    start, inner = tl.program_id(0) % across * (T.outputs // PARTS), depth_of(inner_spans, H)
    lane = tl.arange(0, T.outputs)
    n = (e * PARTS + lane % PARTS) * inner + tl.minimum(start + lane // PARTS, inner - 1)
    both = product(x, (pick // TOP_K).to(tl.int64), w, n, spans, W, T.step)
    store_rows(Rows(out, None), row, real, start, between_projections(both, A), None, inner, H)


@triton.jit(do_not_specialize=["experts", "across", "spans"])
def _down(
    out: tl.tensor,
    x: Rows,
    w: Matrices,
    s: Schedule,
    experts: tl.tensor,
    across: tl.tensor,
    spans: tl.tensor,
    width: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    await_inputs()
    e, first, stop = _find_tile(s, tl.program_id(0) // across, experts)
    if first >= stop:
        return
    row, real = _rows_of(first, stop, T.rows)
    column = tl.program_id(0) % across * T.outputs + tl.arange(0, T.outputs)
    n = e * width + tl.minimum(column, width - 1)
    y = product(x, row, w, n, spans, W, T.step, first, stop - first)
    pick = row if s.picks is None else tl.load(s.picks + row)  # earlier, it would hold registers
    at = out + pick.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(at, tl.trans(y.to(tl.bfloat16)), real[:, None] & (column < width)[None, :])
