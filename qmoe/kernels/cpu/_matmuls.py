"""The kernels that read a weight.

Shapes, dtypes and devices have been checked by `qmoe.functional`; nothing here is safe without it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe.formats import Scheme, out_features, packed_along_outputs
from qmoe.kernels._arguments import ACTIVATIONS, FlatMap, FlatWeight, sums_exactly, take_apart
from qmoe.kernels.cpu._call import DTYPES, Call

_FLOATING, _INT8_PER_BLOCK, _INT8_PER_TOKEN = range(3)


def _add_weight(
    call: Call,
    weight: FlatWeight,
    k: int,
    activations: int | None = None,
    rounding: torch.dtype = torch.float32,
    may_turn: bool = False,
) -> bool:
    """Append a struct Weight. Returns whether it describes ``W.T``, which is how it is stored."""
    codes, scale, _, name = weight
    n, (coding, group, offset, row_scale) = out_features(codes, k), take_apart(weight, k)
    if name:
        scheme = Scheme.parse(name)
        if activations is None and scheme.activations == "int8":
            activations = _INT8_PER_TOKEN if scheme.per_token else _INT8_PER_BLOCK
    activations = activations or _FLOATING

    turned = packed_along_outputs(codes, k)
    if may_turn and not codes.is_contiguous() and codes.shape[-1] == k:
        exact = activations == _INT8_PER_TOKEN and sums_exactly(weight, k)
        whole_bytes = not name or scheme.bits == 8
        turned |= whole_bytes and codes.mT.is_contiguous() and (activations == _FLOATING or exact)
    call.array(codes.mT if turned else codes, coding if name else codes.dtype)
    call.arrays([t.mT if turned and t is not None else t for t in (scale, offset)], "e8m0")
    sizes = (n, k, group, 1) if not turned else (k, n, 1, group) if name else (k, n, n, 1)
    call.fields += (*sizes, activations, DTYPES[rounding])
    call.arrays([row_scale])
    return turned


def _add_map(call: Call, tensors: FlatMap) -> None:
    call.arrays(tensors)
    call.fields.append(next((t.shape[-2] for t in tensors if t is not None), 0))


def map_input(out: Tensor, x: Tensor, *tensors: Tensor | None) -> None:
    call, k = Call(out, x), x.shape[-1]
    _add_map(call, tensors)
    call.run("qmoe_map_input", x.numel() // k, k)


def linear(
    out: Tensor,
    x: Tensor,
    weight: FlatWeight,
    k: int,
    bias: Tensor | None,
    ends: Tensor | None = None,
    x_scale: Tensor | None = None,
    rounding: torch.dtype = torch.float32,
    activation: str | None = None,
) -> None:
    call, n = Call(out, x, x_scale, bias, ends), out.shape[-1]
    coded = None if x_scale is None else _INT8_PER_TOKEN
    turned = _add_weight(call, weight, k, coded, rounding, may_turn=True)
    sizes = out.numel() // n, 1 if ends is None else ends.shape[0], 0, k if turned else n
    call.run("qmoe_linear", *sizes, turned, ACTIVATIONS.index(activation))


def window_product(
    out: Tensor,
    x: Tensor,
    ends: Tensor | None,
    weight: FlatWeight,
    k: int,
    window: tuple[int, int],
    transposed: bool,
    rounding: torch.dtype,
) -> None:
    call = Call(out, x, None, None, ends)
    whole = window[1] == out_features(weight[0], k)
    if _add_weight(call, weight, k, _FLOATING, rounding, may_turn=whole):
        window, transposed = (0, k), not transposed
    call.run("qmoe_linear", len(x), 1 if ends is None else len(ends), *window, transposed, 0)


def outer(out: Tensor, a: Tensor, b: Tensor, ends: Tensor | None, accumulate: bool) -> None:
    Call(out, a, b, ends).run("qmoe_outer", len(a), *out.shape, accumulate)


def experts(
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    mixing: Tensor,
    gate_up: FlatWeight,
    down: FlatWeight,
    biases: Sequence[Tensor | None],
    clamp: Sequence[float],
    maps: tuple[FlatMap, FlatMap],
    activation: str,
    gated: bool,
) -> None:
    hidden = x.shape[-1]
    count, both, _ = gate_up[0].shape
    call = Call(out, x, ids, mixing, *biases)
    _add_weight(call, gate_up, hidden)
    _add_weight(call, down, both // (1 + gated))
    for tensors in maps:
        _add_map(call, tensors)
    sizes = x.numel() // hidden, ids.shape[-1], count, gated, ACTIVATIONS.index(activation)
    call.run("qmoe_experts", *sizes, reals=clamp)


def route(
    out: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    correction: Tensor | None,
    scale: float,
    *rule: int,
) -> None:
    hidden = x.shape[-1]
    call = Call(*out, x, bias, correction, outputs=2)
    _add_weight(call, (weight, None, None, ""), hidden)
    call.run("qmoe_route", x.numel() // hidden, *rule, reals=[scale])


def embedding(out: Tensor, ids: Tensor, weight: FlatWeight) -> None:
    call = Call(out, ids)
    _add_weight(call, weight, out.shape[-1])
    call.run("qmoe_embedding", ids.numel())


def round_weight(out: FlatWeight, source: Tensor) -> None:
    k = source.shape[-1]
    call = Call(source, outputs=0)
    _add_weight(call, out, k)
    call.run("qmoe_round_weight", source.numel() // k)
