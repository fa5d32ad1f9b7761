"""Choosing each token's experts from a router's logits."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from qmoe._runtime.checks import (
    FLOATS,
    INDICES,
    check,
    check_choice,
    check_rank,
    check_rows,
    check_tensor,
)
from qmoe.functional import check_indices, choose_experts

_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS = range(3)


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
    check_rows("x", x)
    experts = check_rank("x", x, "T", "E")[1]
    check("bias", bias, (experts,), FLOATS, x.device)
    check_choice("group_select_mode", group_select_mode, (0, 1))
    check_choice("renorm", renorm, (0, 1))
    check_choice("norm_type", norm_type, (_SOFTMAX, _SIGMOID, _SQRT_SOFTPLUS))
    if group_count < 1 or experts % group_count:
        raise ValueError(f"group_count: expected a divisor of {experts}, got {group_count}")
    if not 1 <= k_group <= group_count:
        raise ValueError(f"k_group: expected 1 to {group_count}, got {k_group}")
    _check_k(k, 1, experts // group_count * k_group)

    if norm_type == _SOFTMAX:
        scores = x.softmax(-1, dtype=torch.float32)
    else:
        scores = x.float().sigmoid() if norm_type == _SIGMOID else softplus(x.float()).sqrt()
    if input_ids is None and tid2eid is None:
        ranks = scores if bias is None else scores + bias
        ids = choose_experts(ranks, k, group_count, k_group, group_select_mode + 1)
    elif k_group < group_count:
        raise ValueError("tid2eid: is not supported with a choice among groups")
    else:
        ids = _look_up(x, k, input_ids, tid2eid)
    weights = scores.gather(-1, ids)
    if renorm or norm_type != _SOFTMAX:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    if routed_scaling_factor != 1:
        weights = weights * routed_scaling_factor
    return weights.to(x.dtype), ids.int(), scores.detach()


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
    *tokens, experts = check_rows("x", x)
    check("finished", finished, tuple(tokens), (torch.bool,), x.device)
    _check_k(k, 0, experts)
    scores = x.softmax(-1, dtype=torch.float32)
    ids = choose_experts(scores, k)
    weights = scores.gather(-1, ids).to(x.dtype)
    if finished is not None:
        ids = ids.masked_fill(finished[..., None], experts)
    numbers = torch.arange(ids.numel(), dtype=torch.int32, device=x.device).view(k, *tokens)
    return weights, ids.int(), numbers.movedim(0, -1).contiguous()


def _check_k(k: int, least: int, most: int) -> None:
    if not least <= k <= most:
        raise ValueError(f"k: expected {least} to {most}, the experts to choose from, got {k}")


def _look_up(x: Tensor, k: int, input_ids: Tensor | None, tid2eid: Tensor | None) -> Tensor:
    if input_ids is None or tid2eid is None:
        missing = "input_ids" if input_ids is None else "tid2eid"
        raise ValueError(f"{missing}: expected a tensor, since input_ids and tid2eid go together")
    check_tensor("tid2eid", tid2eid)
    vocabulary = check_rank("tid2eid", tid2eid, "V", "k")[0]
    check("input_ids", input_ids, x.shape[:1], INDICES, x.device)
    check("tid2eid", tid2eid, (vocabulary, k), INDICES, x.device)
    check_indices("input_ids", input_ids, 0, vocabulary - 1)
    ids = tid2eid.index_select(0, input_ids).long()
    check_indices("tid2eid", ids, 0, x.shape[1] - 1)
    return ids
