"""Sorting tokens by expert and back, for those who run the expert pass step by step."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rank
from qmoe.functional._checks import check_expert_ids
from qmoe.functional._op import define_op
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
    token_of_row, group_list, places = _op(expert_ids, num_experts)
    return x[token_of_row], group_list, places


def unsort_and_mix(rows: Tensor, places: Tensor, expert_weights: Tensor) -> Tensor:
    """``y[t] = sum_j expert_weights[t, j] * rows[places[t, j]]``: the way back from sorting."""
    return _mix_op(rows, places, expert_weights)


def _mix_outputs(rows: Tensor, places: Tensor, mixing: Tensor) -> Tensor:
    tokens, top_k = check_rank("places", places, "T", "k")
    width = check_rank("rows", rows, "T * k", "H")[1]
    check("rows", rows, (tokens * top_k, width), FLOATS, rows.device)
    check("places", places, (tokens, top_k), INDICES, rows.device)
    check("expert_weights", mixing, (tokens, top_k), FLOATS, rows.device)
    return rows.new_empty((tokens, width))


def _mix_definition(rows: Tensor, places: Tensor, mixing: Tensor) -> Tensor:
    if len(outside := places[(places < 0) | (places >= len(rows))]):
        raise ValueError(f"places: expected rows from 0 to {len(rows) - 1}, got {int(outside[0])}")
    return (rows[places].float() * mixing[..., None]).sum(1)


def _outputs(ids: Tensor, num_experts: int) -> tuple[Tensor, ...]:
    check_dtype("expert_ids", ids.dtype, INDICES)
    if num_experts < 1:
        raise ValueError(f"num_experts: expected a positive int, got {num_experts}")
    shapes = (ids.numel(),), (num_experts,), check_rank("expert_ids", ids, "T", "k")
    return tuple(ids.new_empty(shape, dtype=torch.int64) for shape in shapes)


def _definition(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    check_expert_ids(ids)
    in_order, picks = ids.flatten().long().sort(stable=True)
    ends = torch.searchsorted(in_order, torch.arange(num_experts, device=ids.device), right=True)
    return picks // max(ids.shape[1], 1), ends, picks.argsort().view(ids.shape)


_op = define_op(
    "sort_by_expert",
    "Tensor expert_ids, SymInt num_experts",
    returns="(Tensor, Tensor, Tensor)",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.sort,
    only_on="gpu",
    differentiable=False,
)
_mix_op = define_op(
    "unsort_and_mix",
    "Tensor rows, Tensor places, Tensor expert_weights",
    outputs=_mix_outputs,
    definition=_mix_definition,
    kernel=ops.mix,
    only_on="gpu",
)
