"""The whole expert pass of an MoE layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_rank
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.memory import new_result
from qmoe.formats import maps_input
from qmoe.functional._activation import activate, check_activation
from qmoe.functional._checks import check_expert_ids, check_picks
from qmoe.functional._grouped import grouped_linear
from qmoe.functional._input_map import check_map, map_schema, mapped, split_map
from qmoe.functional._op import define_op
from qmoe.functional._outer import grouped_outer
from qmoe.functional._sort import sort_by_expert
from qmoe.functional._stepwise import stepwise_experts
from qmoe.functional._swiglu import NO_CLAMP, SwiGLUClamp
from qmoe.functional._weights import (
    Weight,
    check_weight,
    check_width,
    flatten,
    in_features,
    project,
    rounded_input,
    unflatten,
    unstack,
    weight_schema,
)
from qmoe.functional._window import window_product
from qmoe.kernels import ops


def experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    clamp: SwiGLUClamp | None = None,
    activation: str = "silu",
    gated: bool = True,
) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * down[e](h)``, with all the experts in one call.

    Here ``e = expert_ids[t, j]``, and ``h = activation(gate[e](x[t])) * up[e](x[t])``, or without a
    gate ``h = activation(up[e](x[t]))``. Each projection quantizes its input as its scheme says,
    and everything between them stays in fp32.

    Args:
        x: ``[..., H]``.
        expert_ids: ``[..., k]``. An id of `E` or more means "skip"; a negative one raises,
            except on a GPU, where it is skipped too.
        expert_weights: ``[..., k]``.
        gate_up: ``[E, 2I, H]``, the gate's rows first; ``[E, I, H]`` without a gate.
        down: ``[E, H, I]``.
        gate_up_bias, down_bias: ``[E, 2I]`` (or ``[E, I]``) and ``[E, H]``.
        clamp: as for `swiglu`; only with gated SiLU.
        activation: "silu", "gelu", "gelu_tanh" or "relu2" (the square of ReLU).
        gated: whether `gate_up` holds a gate.
    """
    check_width(x, gate_up)
    check_activation(activation, gated, clamp)
    codes, inner = gate_up if isinstance(gate_up, Tensor) else gate_up.codes, in_features(down)
    if check_rank("gate_up", codes, "E", "2I" if gated else "I", "H")[1] != (
        rows := (1 + gated) * inner
    ):
        raise ValueError(
            f"gate_up: expected shape [E, {rows}, H] to match down, got {list(gate_up.shape)}"
        )
    if (maps_input(gate_up) or maps_input(down)) and on_gpu(x.device):

        def network(rows: Tensor, ends: Tensor) -> Tensor:  # the GPU's fused pass has no input maps
            h = grouped_linear(rows, gate_up, ends, gate_up_bias)
            return grouped_linear(activate(h, activation, gated, clamp), down, ends, down_bias)

        check_picks(x, expert_ids, expert_weights)
        y = stepwise_experts(x.float(), expert_ids, expert_weights, codes.shape[0], network)
        return y.to(x.dtype)
    (gate_up, first_map), (down, second_map) = split_map(gate_up), split_map(down)
    weights = *flatten(gate_up), *flatten(down), gate_up_bias, down_bias
    return _op(
        x,
        expert_ids,
        expert_weights,
        *weights,
        *(clamp or NO_CLAMP),
        *first_map,
        *second_map,
        activation,
        bool(gated),
    )


def _split(rest: Sequence[Any]) -> tuple[Any, Any, Any, SwiGLUClamp | None]:
    """The two flat weights, their biases, and the clamp."""
    clamp = SwiGLUClamp(*rest[10:13])
    return rest[:4], rest[4:8], rest[8:10], None if clamp == NO_CLAMP else clamp


def _outputs(x: Tensor, ids: Tensor, mixing: Tensor, *rest: Any) -> Tensor:
    check_picks(x, ids, mixing)
    hidden, device, parts = x.shape[-1], x.device, 1 + rest[20]
    count, both, _ = check_rank("gate_up", rest[0], "E", "2I", "H")
    check_weight("gate_up", rest[:4], (count, both // parts * parts), hidden, device)
    check_weight("down", rest[4:8], (count, hidden), both // parts, device)
    check("gate_up_bias", rest[8], (count, both), FLOATS, device)
    check("down_bias", rest[9], (count, hidden), FLOATS, device)
    check_map("gate_up", rest[13:16], (count,), hidden, device, most=parts)
    check_map("down", rest[16:19], (count,), both // parts, device)
    return new_result(x, x.shape)


def _definition(x: Tensor, ids: Tensor, mixing: Tensor, *rest: Any) -> Tensor:
    check_expert_ids(ids)
    first, second, biases, clamp = _split(rest)
    hidden, inner = x.shape[-1], first[0].shape[1] // (1 + rest[20])
    stacks = unstack(unflatten(first, hidden)), unstack(unflatten(second, inner))

    def through(which: int, e: int, rows: Tensor) -> Tensor:
        tensors = [t if t is None else t[e] for t in (rest[16:19] if which else rest[13:16])]
        if any(t is not None and len(t) == 2 for t in tensors):  # gate and up have a map each
            halves = (
                project(mapped(rows, tensors, p), stacks[0][e]).chunk(2, 1)[p] for p in (0, 1)
            )
            y = torch.cat(list(halves), 1)
        else:
            y = project(mapped(rows, tensors), stacks[which][e])
        return y if biases[which] is None else y + biases[which][e]

    tokens = x.reshape(-1, hidden).float()
    ids, mixing = (t.reshape(len(tokens), t.shape[-1]) for t in (ids, mixing))
    y = torch.zeros_like(tokens)
    for e in map(int, ids[ids < len(first[0])].unique()):
        token, pick = torch.where(ids == e)
        answer = through(1, e, activate(through(0, e, tokens[token]), *rest[19:], clamp))
        y.index_add_(0, token, answer * mixing[token, pick, None].float())
    return y.reshape(x.shape)


def _kernel(out: Tensor, x: Tensor, ids: Tensor, mixing: Tensor, *rest: Any) -> None:
    ops.experts(
        out,
        x,
        ids,
        mixing,
        rest[:4],
        rest[4:8],
        rest[8:10],
        rest[10:13],
        (rest[13:16], rest[16:19]),
        *rest[19:],
    )


def _gradient(
    grad: Tensor, wanted: Sequence[int], x: Tensor, ids: Tensor, mixing: Tensor, *rest: Any
) -> dict[int, Tensor]:
    """The pass again, step by step and then backwards, so that nothing of it had to be kept."""
    if any(tensor is not None for tensor in rest[13:19]):
        return {}  # the definition knows the input maps
    first, second, (first_bias, second_bias), clamp = _split(rest)
    count, hidden, inner = len(first[0]), x.shape[-1], first[0].shape[1] // (1 + rest[20])
    tokens = x.reshape(-1, hidden)
    rows, ends, places = sort_by_expert(tokens, ids.reshape(len(tokens), ids.shape[-1]), count)
    pick_of_row = places.flatten().argsort()
    dy = grad.reshape(tokens.shape)[pick_of_row // max(ids.shape[-1], 1)]
    share = mixing.flatten()[pick_of_row, None].float()

    both = grouped_linear(rows, unflatten(first, hidden), ends, first_bias, out_dtype=torch.float32)
    h, pull_back = torch.func.vjp(lambda both: activate(both, *rest[19:], clamp), both)[:2]
    dh = window_product(dy, ends, second, inner, transposed=True)
    (dboth,) = pull_back(dh * share)

    found = {}
    if 0 in wanted:
        found[0] = window_product(dboth, ends, first, hidden, transposed=True)[places].sum(1)
    if 2 in wanted:
        per_row = (dh * rounded_input(h, unflatten(second, inner))).sum(1)
        if second_bias is not None:
            per_row += grouped_linear(dy, second_bias[:, None], ends, out_dtype=torch.float32)[:, 0]
        found[2] = per_row[places]
    if 3 in wanted and not first[3]:
        found[3] = grouped_outer(dboth, rows, ends, out_dtype=first[0].dtype)
    if 7 in wanted and not second[3]:
        found[7] = grouped_outer(dy, h * share, ends, out_dtype=second[0].dtype)
    if 11 in wanted:
        found[11] = grouped_outer(torch.ones_like(share), dboth, ends, out_dtype=torch.float32)
    if 12 in wanted:
        found[12] = grouped_outer(share, dy, ends, out_dtype=torch.float32)
    return found


_op = define_op(
    "experts",
    "Tensor x, Tensor expert_ids, Tensor expert_weights, "
    f"{weight_schema('gate_up')}, {weight_schema('down')}, "
    "Tensor? gate_up_bias, Tensor? down_bias, float limit, float alpha, float up_bias, "
    f"{map_schema('gate_up')}, {map_schema('down')}, str activation, bool gated",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    gradient=_gradient,
)
