"""The kernels that read no weight matrix.

Shapes, dtypes and devices have been checked by `qmoe.functional`; nothing here is safe without it.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from qmoe.kernels._arguments import (
    ACTIVATIONS,
    L2_EPS,
    MX_ROUNDINGS,
    SCORINGS,
    AttentionForm,
    ScanInputs,
    SequenceLayout,
    StateSlots,
)
from qmoe.kernels.cpu._call import Call

GATES = ("none", "first", "second", "even")
SCALINGS = ("dynamic", "dynamic_multiplier", "static", "static_divisor")


def quantize(
    out: tuple[Tensor, Tensor | None],
    x: Tensor,
    smooth: Tensor | None = None,
    offsets: Tensor | None = None,
    ends: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    gate: str = "none",
    scaling: str = "dynamic",
    clamp: Sequence[float] = (math.inf, 1, 0),
) -> None:
    """Without a tensor for the scales, which only a CPU allows, the result is left as floats."""
    call = Call(*out, x, smooth, offsets, ends, weight_scale, bias, x_scale)
    width = x.shape[-1] // (1 if gate == "none" else 2)
    sizes = x.numel() // x.shape[-1], width, 1 if ends is None else ends.shape[0]
    call.run("qmoe_quantize", *sizes, GATES.index(gate), SCALINGS.index(scaling), reals=clamp)


def microscale(
    out: tuple[Tensor, Tensor],
    x: Tensor,
    form: tuple[int, int, int, float],
    packed: bool,
    block_size: int,
    rounding: str,
    fit_under: float | None,
    least_amax: float,
) -> None:
    width, call = x.shape[-1], Call(*out, x, bytes_are="e8m0")
    sizes = x.numel() // width, width, block_size, packed, MX_ROUNDINGS.index(rounding)
    call.run("qmoe_microscale", *sizes, *form[:3], reals=[form[3], fit_under or 0, least_amax])


def rms_norm(
    out: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float, groups: int
) -> None:
    call, width = Call(out, weight), x.shape[-1]
    call.rows(x)
    call.run("qmoe_rms_norm", x.numel() // width, width, groups, reals=[eps, offset])


def add_scaled(out: Tensor, x: Tensor | None, y: Tensor, alpha: float) -> None:
    Call(out, x, y).run("qmoe_add_scaled", y.numel(), reals=[alpha])


def gate(out: Tensor, x: Tensor | None, by: Tensor, activation: str | None) -> None:
    call, width = Call(out), out.shape[-1]
    call.rows(x)
    call.rows(by)
    per_row = by.shape[-1] < width
    call.run("qmoe_gate", out.numel() // width, width, per_row, ACTIVATIONS.index(activation))


def pick(
    out: tuple[Tensor, Tensor, Tensor],
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    scoring: str,
    groups: int,
    top_groups: int,
    counted: int,
    renormalize: bool,
    eps: float,
    scale: float,
) -> None:
    rule = top_k, SCORINGS.index(scoring), groups, top_groups, counted, renormalize
    Call(*out, logits, bias).run("qmoe_pick", *logits.shape, *rule, reals=[eps, scale])


def place(out: tuple[Tensor, Tensor], ids: Tensor, first: int, highest: int, capacity: int) -> None:
    Call(*out, ids).run("qmoe_place", ids.numel(), first, len(out[1]), highest, capacity)


def spread(out: Tensor, x: Tensor, places: Tensor) -> None:
    call = Call()
    call.array(out, "int8")
    call.array(x, "int8")
    call.arrays([places])
    call.run("qmoe_spread", len(out), *places.shape, math.prod(x.shape[1:]) * x.itemsize)


def mix(out: Tensor, rows: Tensor, places: Tensor, mixing: Tensor, dropping: bool = False) -> None:
    sizes = len(rows), *places.shape, rows.shape[1]
    Call(out, rows, places, mixing).run("qmoe_mix", *sizes, dropping)


def _add_slots(call: Call, slots: StateSlots | None) -> None:
    call.arrays(slots or [None] * 4)
    call.fields += slots.values.shape[:2] if slots else (0, 0)


def causal_conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: StateSlots | None,
) -> None:
    call = Call(out, weight, bias)
    call.rows(x)
    _add_slots(call, slots)
    call.run("qmoe_causal_conv", *x.shape, weight.shape[2], ACTIVATIONS.index(activation))


def scan(out: Tensor, a: ScanInputs, slots: StateSlots | None) -> None:
    call = Call(out, a.A_log, a.dt_bias, a.skip)
    for tensor, dims in ((a.q, 2), (a.k, 2), (a.v, 2), (a.dt, 1), (a.beta, 1)):
        call.rows(tensor, dims)
    _add_slots(call, slots)
    call.run("qmoe_scan", *out.shape, *a.k.shape[2:], reals=[a.dt_min, a.dt_max, L2_EPS])


def attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    frequencies: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    starts: Tensor,
    form: AttentionForm,
) -> None:
    batch, length, heads, dim = q.shape
    blocks, kv_heads, block_size, _ = keys.shape
    call = Call(out, q, k, v, keys, values, frequencies, sinks, table, starts)
    sizes = batch, length, heads, kv_heads, dim, frequencies.shape[0]
    places = blocks, block_size, table.shape[1], form.window or 0, form.rolling
    call.run("qmoe_attention", *sizes, *places, reals=[form.scale, form.amplitude])


def _add_layout(call: Call, query: Tensor, key: Tensor, layout: SequenceLayout) -> None:
    query_lengths, _, table, causal = layout
    call.arrays(layout[:3])
    batch = len(query if query_lengths is None else query_lengths)
    rows = math.prod(query.shape[:-2]), math.prod(key.shape[:-1])
    strides = query.shape[1] if query.ndim == 4 else -1, key.shape[1] if key.ndim == 3 else -1
    call.fields += (batch, *rows, -1 if table is None else table.shape[1], *strides, causal)


def indexer(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    factors: Sequence[Tensor | None],
    layout: SequenceLayout,
    round_fp16: bool,
) -> None:
    call = Call(out, query, key, *factors, bytes_are="hif8")
    _add_layout(call, query, key, layout)
    call.run("qmoe_indexer", *query.shape[-2:], out.shape[-1], round_fp16)


def sparse_attention(
    out: tuple[Tensor, Tensor, Tensor],
    query: Tensor,
    query_rope: Tensor | None,
    key: Tensor,
    key_rope: Tensor | None,
    value: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    layout: SequenceLayout,
    scale: float,
    keys_per_entry: int,
) -> None:
    call = Call(*out, query, query_rope, key, key_rope, value, indices, sinks)
    _add_layout(call, query, key, layout)
    widths = key.shape[-1], 0 if key_rope is None else key_rope.shape[-1], value.shape[-1]
    sizes = query.shape[-2], *widths, indices.shape[-1], keys_per_entry
    call.run("qmoe_sparse_attention", *sizes, reals=[scale])


def argmax(out: Tensor, x: Tensor) -> None:
    """The first place of each row's largest value, or -1 where that is NaN or infinite."""
    Call(out, x).run("qmoe_argmax", *x.shape)
