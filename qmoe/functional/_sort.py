"""Sorting tokens by expert and back, for those who run the expert pass step by step."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rank
from qmoe._runtime.devices import on_gpu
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
    token_of_row, group_list, places = sort_picks(expert_ids, num_experts)
    return x[token_of_row], group_list, places


def sort_picks(expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """`sort_by_expert`, with the token of each row in the place of the rows."""
    return _op(_Arguments(expert_ids, num_experts))


def unsort_and_mix(rows: Tensor, places: Tensor, expert_weights: Tensor) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * rows[places[t, j]]``: the way back from sorting."""
    return _mix_op(_MixArguments(rows, places, expert_weights, False, None))


def mix_rows(
    rows: Tensor, places: Tensor, expert_weights: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`unsort_and_mix` from any number of rows, where picks may have been dropped.

    A pick is dropped if its weight is 0, if its place is -1, or if the ``T * k`` rows were cut off
    before its own. No row is then read for it.
    """
    return _mix_op(_MixArguments(rows, places, expert_weights, True, out_dtype))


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
    dropping: bool
    out_dtype: torch.dtype | None


def _mix_outputs(a: _MixArguments) -> Tensor:
    tokens, top_k = check_rank("places", a.places, "T", "k")
    (count, width), device = check_rank("rows", a.rows, "T * k", "H"), a.rows.device
    check("rows", a.rows, (count if a.dropping else tokens * top_k, width), FLOATS, device)
    check("places", a.places, (tokens, top_k), INDICES, device)
    check("expert_weights", a.expert_weights, (tokens, top_k), FLOATS, device)
    return new_result(a.rows, (tokens, width), a.out_dtype)


def _rows_at(a: _MixArguments, place: Tensor) -> Tensor:
    """With zeros where there is no such row."""
    if not (a.dropping or on_gpu(place.device)):  # there the places have not been checked
        return a.rows.index_select(0, place)
    if not len(a.rows):
        return a.rows.new_zeros((len(place), a.rows.shape[1]))
    nearest = place.clamp(0, len(a.rows) - 1)
    return a.rows.index_select(0, nearest).where((place == nearest)[:, None], 0)


def _mix_definition(a: _MixArguments) -> Tensor:
    rows, places, lowest, limit = a.rows, a.places, 0, len(a.rows)
    if a.dropping:
        places = places.where(a.expert_weights != 0, -1)
        lowest, limit = -1, max(limit, places.numel())
    if len(outside := places[(places < lowest) | (places >= limit)]):
        raise ValueError(
            f"places: expected rows from {lowest} to {limit - 1}, got {int(outside[0])}"
        )
    weights = a.expert_weights.float().where((places >= 0) & (places < len(rows)), 0)
    y = rows.new_zeros((len(places), rows.shape[1]), dtype=torch.float32)
    for place, weight in zip(places.T, weights.T, strict=True):
        y = y.addcmul(_rows_at(a, place), weight[:, None])
    return y


def _mix_kernel(out: Tensor, a: _MixArguments) -> None:
    if not on_gpu(out.device):
        return ops.mix(out, a.rows, a.places, a.expert_weights, a.dropping)
    # There a pick is always skipped if its place is no row.
    places = a.places.where(a.expert_weights != 0, -1) if a.dropping else a.places
    ops.mix(out, a.rows, places, a.expert_weights)


def _mix_gradient(grad: Tensor, wanted: Collection[str], a: _MixArguments) -> Gradients:
    """A pick at a time, so that no temporary is as large as the rows."""
    grad, found = grad.float(), {}
    if "rows" in wanted:
        count, width = a.rows.shape
        used = (a.places >= 0) & (a.places < count)
        if a.dropping:
            used &= a.expert_weights != 0
        places = a.places.where(used, count)  # a spare row
        total = new_result(grad, (count + 1, width)).zero_()
        for place, weight in zip(places.T, a.expert_weights.T, strict=True):
            total.index_add_(0, place, grad * weight[:, None])
        found["rows"] = total[:count]
    if "expert_weights" in wanted:
        found["expert_weights"] = dots = grad.new_empty(a.places.shape)
        for j, place in enumerate(a.places.T):
            dots[:, j] = (_rows_at(a, place) * grad).sum(1)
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
    kernel=_mix_kernel,
    gradient=_mix_gradient,
)
