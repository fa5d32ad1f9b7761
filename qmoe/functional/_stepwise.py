"""The expert pass in separate steps, for experts that the fused call cannot express."""

from collections.abc import Callable

import torch
from torch import Tensor

from qmoe._runtime.devices import on_gpu
from qmoe.functional._checks import picks_as_rows
from qmoe.functional._sort import sort_by_expert, unsort_and_mix


def dtype_between_steps(x: Tensor) -> torch.dtype:
    """What the fused pass keeps between its matmuls. A GPU's fast ones take only bf16."""
    return x.dtype if x.dtype == torch.bfloat16 and on_gpu(x.device) else torch.float32


def stepwise_experts(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    num_experts: int,
    network: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Sort tokens ``[..., H]`` by expert, run `network` on them, and mix its answers.

    Args:
        x: the rows and the result have its dtype, so pass ``x.float()`` to stay in fp32 throughout.
        expert_ids, expert_weights: ``[..., k]``, as for `experts`.
        network: takes the sorted rows ``[T * k, H]`` and their group list ``[E]``, and gives as
            many rows. Those after the last group are skipped picks, whose answers are ignored.
    """

    def with_zeros(rows: Tensor, ends: Tensor) -> Tensor:
        used = torch.arange(rows.shape[0], device=rows.device) < ends[-1:]
        return network(rows, ends).where(used[:, None], 0)

    return sort_run_and_mix(x, expert_ids, expert_weights, num_experts, with_zeros)


def sort_run_and_mix(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    num_experts: int,
    network: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`stepwise_experts`, for a `network` that answers skipped picks with zeros."""
    tokens, ids, mixing = picks_as_rows(x, expert_ids, expert_weights)
    rows, ends, places = sort_by_expert(tokens, ids, num_experts)
    y = unsort_and_mix(network(rows, ends), places, mixing.where(places < ends[-1:], 0))
    return y.to(x.dtype).view(*x.shape[:-1], y.shape[-1])
