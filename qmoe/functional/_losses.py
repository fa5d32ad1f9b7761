"""The auxiliary losses that train a router."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from qmoe._runtime.checks import FLOATS, INDICES, can_read, check, check_choice, check_rows
from qmoe.functional._checks import check_expert_ids


def load_balancing_loss(
    logits: Tensor, expert_ids: Tensor, *, mask: Tensor | None = None, scoring: str = "softmax"
) -> Tensor:
    """Switch Transformer's loss, ``E * sum_e f[e] * P[e]``: 1 when the load is even.

    `f` is each expert's share of the picks, and `P` its mean probability, which carries the
    gradient. transformers' ``load_balancing_loss_func`` gives `top_k` times this, over all layers'
    tokens together: to match it, stack the layers' logits and ids and multiply by `top_k`.

    Args:
        logits, expert_ids: ``[..., E]`` and ``[..., k]``, from ``route(..., return_logits=True)``.
            An id of `E` or more is a pick that no expert gets.
        mask: bool or integers, nonzero for the tokens that count. Its shape is that of
            ``logits[..., 0]``, or the end of it: ``[B, S]`` serves ``[layers, B, S, E]``.
        scoring: "softmax", or "sigmoid", whose scores are divided by their sum, as in DeepSeek-V3.

    Returns:
        An fp32 scalar, which is 0 if no token counts.
    """
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    z, shares = _counted(logits, mask)
    count, top_k = z.shape[1], max(expert_ids.shape[-1], 1) if expert_ids.ndim else 1
    check("expert_ids", expert_ids, (*logits.shape[:-1], top_k), INDICES, logits.device)
    if can_read(expert_ids):
        check_expert_ids(expert_ids)
    ids = expert_ids.flatten().long()
    ids = ids.where((ids >= 0) & (ids < count), count)
    # Integer counts are exact, and the same in any order of adding.
    counted = (shares > 0).long().repeat_interleave(top_k)
    picks = ids.new_zeros(count + 1).index_add(0, ids, counted)
    load = picks[:count].float() / picks.sum().clamp(min=1)
    probabilities = (z if scoring == "softmax" else logsigmoid(z)).softmax(-1)
    return count * (load * (probabilities * shares[:, None]).sum(0)).sum()


def router_z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """ST-MoE's loss, the mean of ``logsumexp(logits) ** 2``, which keeps the logits small.

    Args:
        logits: ``[..., E]``, from ``route(..., return_logits=True)``.
        mask: as for `load_balancing_loss`.

    Returns:
        An fp32 scalar, which is 0 if no token counts.
    """
    z, shares = _counted(logits, mask)
    return (z.logsumexp(-1).square() * shares).sum()


def _counted(logits: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """fp32 logits ``[T, E]`` with padding zeroed, since it may hold NaN; each token's share."""
    tokens = check_rows("logits", logits, (*FLOATS, torch.float64))[:-1]
    if mask is None:
        mask = logits.new_ones(tokens, dtype=torch.bool)
    elif not isinstance(mask, Tensor):
        raise TypeError(f"mask: expected a tensor, got {type(mask).__name__}")
    # Not floats: they may be an additive mask, in which 0 marks the tokens that count.
    shape, dtypes = tokens[max(len(tokens) - mask.ndim, 0) :], (torch.bool, *INDICES, torch.uint8)
    check("mask", mask, shape, dtypes, logits.device)
    counts = (mask != 0).expand(tokens).reshape(-1)
    z = logits.reshape(-1, logits.shape[-1]).float().where(counts[:, None], 0)
    return z, counts.float() / counts.sum().clamp(min=1)
