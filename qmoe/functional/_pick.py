"""Choosing experts from logits that are already there, with every rule that Ascend's gate has."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from qmoe._runtime.checks import FLOATS, check, check_choice, check_rank, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._route import check_top_k, choose_experts
from qmoe.kernels import SCORINGS, ops


class PickRule(NamedTuple):
    """How logits become picks.

    Attributes:
        scoring: "softmax", "sigmoid" or "sqrt_softplus".
        groups, top_groups, counted: only the experts of the `top_groups` best groups can be
            picked. A group counts by the sum of its `counted` best, which is 1 or 2.
        renormalize, eps, scale: the weights are divided by their sum plus `eps`, and then scaled.
    """

    top_k: int
    scoring: str = "softmax"
    groups: int = 1
    top_groups: int = 1
    counted: int = 1
    renormalize: bool = False
    eps: float = 0.0
    scale: float = 1.0

    def scores(self, logits: Tensor) -> Tensor:
        if self.scoring == "softmax":
            return logits.softmax(-1, dtype=torch.float32)
        logits = logits.float()
        return logits.sigmoid() if self.scoring == "sigmoid" else softplus(logits).sqrt()

    def weights(self, scores: Tensor, ids: Tensor) -> Tensor:
        weights = scores.gather(-1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + self.eps)
        return weights * self.scale


def pick_experts(x: Tensor, bias: Tensor | None, rule: PickRule) -> tuple[Tensor, Tensor, Tensor]:
    """Rank ``scores + bias`` for logits ``[T, E]``: best first, and of equals the lower id first.

    Returns:
        Weights ``[T, k]`` in the dtype of `x`, int32 ids, and fp32 scores ``[T, E]``. Only the
        weights have a gradient.
    """
    bias = bias.detach() if bias is not None and bias.requires_grad else bias
    weights, ids, scores = _op(_Arguments(x, bias, rule))
    return weights, ids, scores.detach() if scores.requires_grad else scores


class _Arguments(NamedTuple):
    x: Tensor
    bias: Tensor | None
    rule: PickRule


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, bias, rule = a
    check_rows("x", x)
    tokens, experts = check_rank("x", x, "T", "E")
    check("bias", bias, (experts,), FLOATS, x.device)
    check_choice("scoring", rule.scoring, SCORINGS)
    check_choice("counted", rule.counted, (1, 2))
    if rule.groups < 1 or experts % rule.groups:
        raise ValueError(f"groups: expected a divisor of {experts}, got {rule.groups}")
    check_top_k(rule.top_k, 0, experts, rule.groups, rule.top_groups)
    picks = tokens, rule.top_k
    scores = new_result(x, x.shape, torch.float32)
    return new_result(x, picks), new_result(x, picks, torch.int32), scores


def _definition(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    x, bias, rule = a
    scores = rule.scores(x)
    ranks = scores if bias is None else scores + bias
    ids = choose_experts(ranks, rule.top_k, rule.groups, rule.top_groups, rule.counted)
    return rule.weights(scores, ids), ids, scores


_op = define_op(
    "pick_experts",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.pick(out, a.x, a.bias, *a.rule),
    only_on="cpu",
)
