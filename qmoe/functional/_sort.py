"""Sorting tokens by expert and back, for those who run the expert pass step by step."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.functional._checks import check_expert_ids
from qmoe.functional._op import Gradients, define_op
from qmoe.kernels import ops


def sort_by_expert(
    x: Tensor, expert_ids: Tensor, num_experts: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Repeat each token once per pick, and sort the copies by expert.

    Args:
        x: ``[T, H]``.
        expert_ids: ``[T, k]``. Skipped picks, with an id of `num_experts` or more, come after the
            last group, where `grouped_linear` gives them zeros.

    Returns:
        The rows ``[T * k, H]``, the group list ``[E]``, and the row of each pick ``[T, k]``.
    """
    tokens, _ = check_rank("x", x, "T", "H")
    top_k = check_rank("expert_ids", expert_ids, "T", "k")[1]
    check("expert_ids", expert_ids, (tokens, top_k), INDICES, x.device)
    token_of_row, group_list, places = _op(_Arguments(expert_ids, num_experts))
    return x[token_of_row], group_list, places


def unsort_and_mix(rows: Tensor, places: Tensor, expert_weights: Tensor) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * rows[places[t, j]]``: the way back from sorting."""
    return _mix_op(_MixArguments(rows, places, expert_weights))


class _Arguments(NamedTuple):
    expert_ids: Tensor
    num_experts: int


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    ids = a.expert_ids
    check_dtype("expert_ids", ids.dtype, INDICES)
    if a.num_experts < 1:
        raise ValueError(f"num_experts: expected a positive int, got {a.num_experts}")
    shapes = (ids.numel(),), (a.num_experts,), check_rank("expert_ids", ids, "T", "k")
    tokens, ends, places = (ids.new_empty(shape, dtype=torch.int64) for shape in shapes)
    return tokens, ends, places


def _definition(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    check_expert_ids(ids := a.expert_ids)
    in_order, picks = ids.flatten().long().sort(stable=True)
    ends = torch.searchsorted(in_order, torch.arange(a.num_experts, device=ids.device), right=True)
    return picks // max(ids.shape[1], 1), ends, picks.argsort().view(ids.shape)


class _MixArguments(NamedTuple):
    rows: Tensor
    places: Tensor
    expert_weights: Tensor


def _mix_outputs(a: _MixArguments) -> Tensor:
    tokens, top_k = check_rank("places", a.places, "T", "k")
    width, device = check_rank("rows", a.rows, "T * k", "H")[1], a.rows.device
    check("rows", a.rows, (tokens * top_k, width), FLOATS, device)
    check("places", a.places, (tokens, top_k), INDICES, device)
    check("expert_weights", a.expert_weights, (tokens, top_k), FLOATS, device)
    return a.rows.new_empty((tokens, width))


def _mix_definition(a: _MixArguments) -> Tensor:
    rows, places = a.rows, a.places
    if len(outside := places[(places < 0) | (places >= len(rows))]):
        raise ValueError(f"places: expected rows from 0 to {len(rows) - 1}, got {int(outside[0])}")
    y = rows.new_zeros((len(places), rows.shape[1]), dtype=torch.float32)
    for place, weight in zip(places.T, a.expert_weights.float().T, strict=True):
        y = y.addcmul(rows.index_select(0, place), weight[:, None])
    return y


def _mix_gradient(grad: Tensor, wanted: Collection[str], a: _MixArguments) -> Gradients:
    """A pick at a time, so that no temporary is as large as the rows."""
    grad, found = grad.float(), {}
    if "rows" in wanted:
        found["rows"] = total = new_result(grad, a.rows.shape).zero_()
        for place, weight in zip(a.places.T, a.expert_weights.T, strict=True):
            total.index_add_(0, place, grad * weight[:, None])
    if "expert_weights" in wanted:
        found["expert_weights"] = dots = grad.new_empty(a.places.shape)
        for j, place in enumerate(a.places.T):
            dots[:, j] = (a.rows.index_select(0, place) * grad).sum(1)
    return found


_op = define_op(
    "sort_by_expert",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.sort(out, a.expert_ids, a.num_experts),
    only_on="gpu",
    differentiable=False,
)
_mix_op = define_op(
    "unsort_and_mix",
    _MixArguments,
    outputs=_mix_outputs,
    definition=_mix_definition,
    kernel=lambda out, a: ops.mix(out, a.rows, a.places, a.expert_weights),
    only_on="gpu",
    gradient=_mix_gradient,
)
