"""The whole expert pass of an MoE layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe.formats._memory import new_result
from qmoe.functional._checks import (
    FLOATS,
    INDICES,
    check,
    check_expert_ids,
    check_rank,
    check_rows,
)
from qmoe.functional._grouped import grouped_linear
from qmoe.functional._op import define_op
from qmoe.functional._outer import grouped_outer
from qmoe.functional._sort import sort_by_expert
from qmoe.functional._swiglu import swiglu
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
from qmoe.kernels.cpu import _matmuls as ops


def experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Weight, down: Weight
) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * down[e](swiglu(gate_up[e](x[t])))``, in one call.

    Here ``e = expert_ids[t, j]``. Each projection quantizes its input as its scheme says, and
    everything between them stays in fp32.

    Args:
        x: ``[..., H]``.
        expert_ids: ``[..., k]``. An id of `E` or more means "skip"; a negative one raises.
        expert_weights: ``[..., k]``.
        gate_up: ``[E, 2I, H]``, the gate's rows first.
        down: ``[E, H, I]``.
    """
    check_width(x, gate_up)
    first, inner = flatten(gate_up), in_features(down)
    if check_rank("gate_up", first[0], "E", "2I", "H")[1] != 2 * inner:
        raise ValueError(
            f"gate_up: expected shape [E, {2 * inner}, H] to match down, got {list(gate_up.shape)}"
        )
    return _op(x, expert_ids, expert_weights, *first, *flatten(down))


def _outputs(x: Tensor, ids: Tensor, mixing: Tensor, *weights: Any) -> Tensor:
    *rows, hidden = check_rows("x", x)
    device, picks = x.device, (*rows, ids.shape[-1] if ids.ndim else 1)
    check("expert_ids", ids, picks, INDICES, device)
    check("expert_weights", mixing, picks, FLOATS, device)
    count, both, _ = check_rank("gate_up", weights[0], "E", "2I", "H")
    check_weight("gate_up", weights[:4], (count, both // 2 * 2), hidden, device)
    check_weight("down", weights[4:], (count, hidden), both // 2, device)
    return new_result(x, (*rows, hidden))


def _definition(x: Tensor, ids: Tensor, mixing: Tensor, *weights: Any) -> Tensor:
    check_expert_ids(ids)
    hidden, inner = x.shape[-1], weights[0].shape[1] // 2
    gate_up, down = unstack(unflatten(weights[:4], hidden)), unstack(unflatten(weights[4:], inner))
    tokens = x.reshape(-1, hidden).float()
    ids, mixing = (t.reshape(len(tokens), t.shape[-1]) for t in (ids, mixing))
    y = torch.zeros_like(tokens)
    for e in map(int, ids[ids < len(down)].unique()):
        token, pick = torch.where(ids == e)
        answer = project(swiglu(project(tokens[token], gate_up[e])), down[e])
        y.index_add_(0, token, answer * mixing[token, pick, None].float())
    return y.reshape(x.shape)


def _kernel(out: Tensor, x: Tensor, ids: Tensor, mixing: Tensor, *weights: Any) -> None:
    ops.experts(out, x, ids, mixing, weights[:4], weights[4:])


def _gradient(
    grad: Tensor, wanted: Sequence[int], x: Tensor, ids: Tensor, mixing: Tensor, *weights: Any
) -> dict[int, Tensor]:
    """The pass again, step by step and then backwards, so that nothing of it had to be kept."""
    first, second = weights[:4], weights[4:]
    count, hidden, inner = len(first[0]), x.shape[-1], first[0].shape[1] // 2
    tokens = x.reshape(-1, hidden)
    rows, ends, places = sort_by_expert(tokens, ids.reshape(len(tokens), ids.shape[-1]), count)
    pick_of_row = places.flatten().argsort()
    dy = grad.reshape(tokens.shape)[pick_of_row // max(ids.shape[-1], 1)]
    share = mixing.flatten()[pick_of_row, None].float()

    both = grouped_linear(rows, unflatten(first, hidden), ends, out_dtype=torch.float32)
    h, pull_back = torch.func.vjp(swiglu, both)[:2]
    dh = window_product(dy, ends, second, inner, transposed=True)
    (dboth,) = pull_back(dh * share)

    found = {}
    if 0 in wanted:
        found[0] = window_product(dboth, ends, first, hidden, transposed=True)[places].sum(1)
    if 2 in wanted:
        found[2] = (dh * rounded_input(h, unflatten(second, inner))).sum(1)[places]
    if 3 in wanted and not first[3]:
        found[3] = grouped_outer(dboth, rows, ends, out_dtype=first[0].dtype)
    if 7 in wanted and not second[3]:
        found[7] = grouped_outer(dy, h * share, ends, out_dtype=second[0].dtype)
    return found


_op = define_op(
    "experts",
    "Tensor x, Tensor expert_ids, Tensor expert_weights, "
    f"{weight_schema('gate_up')}, {weight_schema('down')}",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    gradient=_gradient,
)
