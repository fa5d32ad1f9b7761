"""Choosing each token's experts from a router's logits."""

import torch
from torch import Tensor

from qmoe._runtime.checks import (
    INDICES,
    check,
    check_choice,
    check_rank,
    check_rows,
    check_tensor,
)
from qmoe.functional import SCORINGS, PickRule, check_indices, pick_experts
from qmoe.npu._common import check_integers, check_reals, renaming


def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Turn logits ``[T, E]`` into scores, and pick each token's `k` best experts.

    Args:
        bias: ``[E]``, added to the scores to rank them, but not to the weights.
        input_ids, tid2eid: ``[T]`` and ``[V, k]``. The picks are then ``tid2eid[input_ids]``.
        k_group, group_count: the experts are in `group_count` equal groups, and only those of the
            `k_group` best can be picked.
        group_select_mode: a group counts by its best expert (0), or by the sum of its two best (1).
        renorm: 1 divides a softmax's weights by their sum plus `eps`, as the others' always are.
        norm_type: 0 is softmax, 1 sigmoid, and 2 ``sqrt(softplus(x))``.
        out_flag: changes nothing, since the scores are always returned.

    Returns:
        The weights ``[T, k]``, times `routed_scaling_factor` and in the dtype of `x`; int32 expert
        ids, best first; and fp32 scores ``[T, E]``.
    """
    check_tensor("x", x)
    if bias is not None:
        check_tensor("bias", bias)
    check_integers(k=k, k_group=k_group, group_count=group_count, norm_type=norm_type)
    check_reals(routed_scaling_factor=routed_scaling_factor, eps=eps)
    check_choice("group_select_mode", group_select_mode, (0, 1))
    check_choice("renorm", renorm, (0, 1))
    check_choice("norm_type", norm_type, (0, 1, 2))
    groups = group_count, k_group, group_select_mode + 1
    weighing = bool(renorm or norm_type), float(eps), float(routed_scaling_factor)
    rule = PickRule(k, SCORINGS[norm_type], *groups, *weighing)
    with renaming(top_k="k", groups="group_count", top_groups="k_group"):
        picked = pick_experts(x, bias, rule)
    if input_ids is None and tid2eid is None:
        return picked
    if k_group < group_count:
        raise ValueError("tid2eid: is not supported with a choice among groups")
    ids, valid = _look_up(x, k, input_ids, tid2eid)
    weights = rule.weights(rule.scores(x), ids).where(valid, torch.nan)
    return weights.to(x.dtype), ids.int(), picked[2]


def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The `k` largest entries of the softmax of logits ``[..., E]``, not renormalized.

    Args:
        finished: bool ``[...]``. Such tokens get the id `E`, which sorts after every expert.

    Returns:
        The weights ``[..., k]`` in the dtype of `x`, int32 expert ids, and the `row_idx` of
        `npu_moe_init_routing`, which numbers pick `j` of token `t` as ``j * T + t``.
    """
    check_tensor("x", x)
    check_integers(k=k)
    *tokens, experts = check_rows("x", x)
    check("finished", finished, tuple(tokens), (torch.bool,), x.device)
    with renaming(top_k="k"):
        weights, ids, _ = pick_experts(x.reshape(-1, experts), None, PickRule(k))
    weights, ids = weights.view(*tokens, k), ids.view(*tokens, k)
    if finished is not None:
        ids = ids.masked_fill(finished[..., None], experts)
    numbers = torch.arange(ids.numel(), dtype=torch.int32, device=x.device).view(k, *tokens)
    return weights, ids, numbers.movedim(0, -1).contiguous()


def _look_up(
    x: Tensor, k: int, input_ids: Tensor | None, tid2eid: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The ids, forced into range where they cannot be checked, and which of them were in it."""
    if input_ids is None or tid2eid is None:
        missing = "input_ids" if input_ids is None else "tid2eid"
        raise ValueError(f"{missing}: expected a tensor, since input_ids and tid2eid go together")
    check_tensor("tid2eid", tid2eid)
    vocabulary = check_rank("tid2eid", tid2eid, "V", "k")[0]
    check("input_ids", input_ids, x.shape[:1], INDICES, x.device)
    check("tid2eid", tid2eid, (vocabulary, k), INDICES, x.device)
    if not vocabulary:
        raise ValueError("tid2eid: expected a row for at least one token id")
    check_indices("input_ids", input_ids, 0, vocabulary - 1)
    rows = input_ids.clamp(0, vocabulary - 1)
    found = tid2eid.index_select(0, rows).long()
    check_indices("tid2eid", found, 0, x.shape[1] - 1)
    ids = found.clamp(0, x.shape[1] - 1)
    return ids, (ids == found) & (rows == input_ids)[:, None]
