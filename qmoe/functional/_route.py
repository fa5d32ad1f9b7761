"""Choosing each token's experts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_choice, check_rank, check_rows
from qmoe.functional._linear import linear
from qmoe.functional._op import define_op
from qmoe.functional._probes import like, rows_like, small, weight_like
from qmoe.functional._weights import check_weight, check_width, project
from qmoe.kernels import ops

_LEAST_EPS = 1e-20  # DeepSeek-V3's, against 0 / 0


def route(
    x: Tensor,
    weight: Tensor,
    top_k: int,
    *,
    renormalize: bool = True,
    bias: Tensor | None = None,
    scoring: str = "softmax",
    correction_bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    eps: float = 0.0,
    return_logits: bool = False,
) -> tuple[Tensor, ...]:
    """The `top_k` largest entries of ``softmax(x @ weight.T + bias)``, computed in fp32.

    Args:
        x: ``[..., H]``.
        weight: ``[E, H]``.
        renormalize: scale the chosen weights to sum to 1, which equals a softmax over them alone.
        scoring: "softmax", or DeepSeek-V3's "sigmoid", which the next four need.
        correction_bias: ``[E]``, added to the scores to rank them, but not to the weights.
        num_groups, top_groups: the experts are in equal groups, and only those of the `top_groups`
            best can be chosen. A group counts by the sum of its two best.
        eps: is added to the sum by which `renormalize` divides, as LFM2 adds 1e-6.
        scale: multiplies the weights.
        return_logits: also return ``x @ weight.T + bias``, for `load_balancing_loss` and
            `router_z_loss`.

    Returns:
        int64 expert ids and fp32 weights, both ``[..., top_k]``: best first, and of equals the
        lower id first. With `return_logits`, fp32 logits ``[..., E]`` follow them.
    """
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    rule = Rule(top_k, renormalize, scoring == "sigmoid", num_groups, top_groups, eps)
    mixing, ids = _op(_Arguments(x, weight, bias, correction_bias, scale, rule))
    if return_logits:
        return ids, mixing, linear(x, weight, bias, out_dtype=torch.float32)
    return ids, mixing


class Rule(NamedTuple):
    """How a router picks; see `route`."""

    top_k: int
    renormalize: bool
    sigmoid: bool
    groups: int
    top_groups: int
    eps: float

    def check(self, experts: int) -> None:
        if not 0 <= self.eps < math.inf or (self.eps and not self.sigmoid):
            raise ValueError(
                "eps: expected a finite number of 0 or more, and 0 without sigmoid scoring, "
                f"got {self.eps}"
            )
        if self.groups < 1 or experts % self.groups or (self.groups > 1 and not self.sigmoid):
            raise ValueError(
                f"num_groups: expected 1, or with sigmoid scoring a divisor of {experts}, "
                f"got {self.groups}"
            )
        check_top_k(self.top_k, 1, experts, self.groups, self.top_groups)


def check_top_k(top_k: int, least: int, experts: int, groups: int, top_groups: int) -> None:
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups: expected 1 to {groups}, got {top_groups}")
    most = experts // groups * top_groups
    if not least <= top_k <= most:
        raise ValueError(
            f"top_k: expected {least} to {most}, the number of experts to choose from, got {top_k}"
        )


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    correction_bias: Tensor | None
    scale: float
    rule: Rule


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor]:
    check_width(a.x, a.weight)
    x, rows, rule = a.x, check_rows("x", a.x)[:-1], a.rule
    count = check_rank("weight", a.weight, "E", "H")[0]
    check_weight("weight", a.weight, (count,), x.device)
    check("bias", a.bias, (count,), FLOATS, x.device)
    check("correction_bias", a.correction_bias, (count,), FLOATS, x.device)
    if a.correction_bias is not None and not rule.sigmoid:
        raise ValueError("correction_bias: expected only with sigmoid scoring")
    rule.check(count)
    shape = (*rows, rule.top_k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def choose_experts(
    ranks: Tensor, top_k: int, groups: int = 1, top_groups: int = 1, counted: int = 2
) -> Tensor:
    """The best ids from the best groups, each of which counts by the sum of its `counted` best."""
    if top_groups == groups:
        return _best(ranks, top_k)
    ranks = ranks.unflatten(-1, (groups, -1))
    winners = _best(ranks.topk(min(counted, ranks.shape[-1])).values.sum(-1), top_groups)
    won = ranks.new_zeros(ranks.shape[:-1], dtype=torch.bool).scatter(-1, winners, True)
    return _best(ranks.where(won[..., None], -torch.inf).flatten(-2), top_k)


def _definition(a: _Arguments) -> tuple[Tensor, Tensor]:
    rule, scale, correction = a.rule, a.scale, a.correction_bias
    logits = project(a.x, a.weight) if a.bias is None else project(a.x, a.weight) + a.bias
    if not rule.sigmoid:
        ids = _best(logits, rule.top_k)
        if rule.renormalize:
            return logits.gather(-1, ids).softmax(-1) * scale, ids
        return logits.softmax(-1).gather(-1, ids) * scale, ids

    scores = logits.sigmoid()
    ranks = scores if correction is None else scores + correction
    ids = choose_experts(ranks, rule.top_k, rule.groups, rule.top_groups)
    mixing = scores.gather(-1, ids)
    if rule.renormalize:
        mixing = mixing / (mixing.sum(-1, keepdim=True) + max(rule.eps, _LEAST_EPS))
    return mixing * scale, ids


def _kernel(out: tuple[Tensor, Tensor], a: _Arguments) -> None:
    rule = a.rule._replace(eps=max(a.rule.eps, _LEAST_EPS))
    ops.route(out, a.x, a.weight, a.bias, a.correction_bias, a.scale, *rule)


def _probe(a: _Arguments) -> _Arguments:
    """With a plain softmax, whose weights barely move if two experts change places."""
    (count, k), rows = a.weight.shape, rows_like(a.x.numel() // a.x.shape[-1])
    x, weight = like(a.x, rows, small(k)), weight_like(a.weight, count, small(k))
    rule = Rule(a.rule.top_k, renormalize=False, sigmoid=False, groups=1, top_groups=1, eps=0.0)
    return _Arguments(x, weight, like(a.bias, count), None, 1.0, rule)


_op = define_op(
    "route", _Arguments, outputs=_outputs, definition=_definition, kernel=_kernel, probe=_probe
)
