"""Low-rank adapters: small trainable matrices beside a weight that stays frozen, and packed."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import check_positive
from qmoe._runtime.memory import outside_inference_mode
from qmoe.functional import Weight, add_scaled, picks_as_rows
from qmoe.layers._experts import GroupedExperts, QuantGroupedExperts
from qmoe.layers._linear import LinearWeightQuant


class LoRA(nn.Module):
    """A layer `base` whose weights act as ``W + alpha / rank * B @ A``."""

    def __init__(self, base: nn.Module, rank: int, alpha: float | None) -> None:
        super().__init__()
        check_positive(rank=rank)
        if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
            raise ValueError(f"alpha: expected a finite number, got {alpha!r}")
        self.base, self.rank = base, rank
        self.alpha = float(2 * rank if alpha is None else alpha)
        self.training = base.training

    def _factors(self, *shape: int) -> tuple[nn.Parameter, nn.Parameter]:
        """A and B for a weight ``[..., N, K]``. B starts at zero, and so changes nothing."""
        (*stack, n, k), like = shape, next(self.base.parameters())
        with outside_inference_mode():
            a = torch.empty((*stack, self.rank, k), dtype=torch.float32, device=like.device)
            a.uniform_(-(k**-0.5), k**-0.5)
            return nn.Parameter(a), nn.Parameter(a.new_zeros((*stack, n, self.rank)))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha:g}"


class LoRALinear(LoRA):
    """``base(x) + alpha / rank * x @ lora_A.T @ lora_B.T``.

    Args:
        base: a `LinearWeightQuant` or an `nn.Linear`.
        alpha: twice the rank by default.
    """

    def __init__(
        self, base: LinearWeightQuant | nn.Linear, rank: int = 8, alpha: float | None = None
    ) -> None:
        if not isinstance(base, LinearWeightQuant | nn.Linear):
            raise TypeError(f"base: expected a linear layer, got {type(base).__name__}")
        if getattr(base, "quant_scale", None) is not None:
            raise ValueError("base: expected a layer with a float output, got one with int8")
        super().__init__(base, rank, alpha)
        self.in_features, self.out_features = base.in_features, base.out_features
        self.lora_A, self.lora_B = self._factors(base.out_features, base.in_features)

    def forward(self, x: Tensor) -> Tensor:
        low = functional.linear(x, self.lora_A, out_dtype=torch.float32)
        return add_scaled(self.base(x), functional.linear(low, self.lora_B), self.alpha / self.rank)


class LoRAExperts(LoRA):
    """Experts that each have an adapter on both projections.

    Args:
        base: `QuantGroupedExperts` or `GroupedExperts`.
        alpha: twice the rank by default.
    """

    base: QuantGroupedExperts | GroupedExperts

    def __init__(
        self, base: QuantGroupedExperts | GroupedExperts, rank: int = 8, alpha: float | None = None
    ) -> None:
        if not isinstance(base, QuantGroupedExperts | GroupedExperts):
            raise TypeError(f"base: expected grouped experts, got {type(base).__name__}")
        super().__init__(base, rank, alpha)
        count, hidden, inner = base.num_experts, base.hidden_size, base.intermediate_size
        self.num_experts, self.hidden_size = count, hidden
        self.gate_up_A, self.gate_up_B = self._factors(count, 2 * inner, hidden)
        self.down_A, self.down_B = self._factors(count, hidden, inner)

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """As the base's, but step by step, since the adapters act between the steps."""
        tokens, ids, mixing = picks_as_rows(x, expert_ids, expert_weights)
        rows, ends, places = functional.sort_by_expert(tokens.float(), ids, self.num_experts)
        weights, biases = self.base._weights(), self.base._biases()
        both = self._project(rows, ends, weights[0], biases[0], self.gate_up_A, self.gate_up_B)
        rows = functional.swiglu(both, clamp=self.base.clamp)
        rows = self._project(rows, ends, weights[1], biases[1], self.down_A, self.down_B)
        return functional.unsort_and_mix(rows, places, mixing).to(x.dtype).view(x.shape)

    def _project(
        self, x: Tensor, ends: Tensor, weight: Weight, bias: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        y = functional.grouped_linear(x, weight, ends, bias)
        update = functional.grouped_linear(functional.grouped_linear(x, a, ends), b, ends)
        return y.add(update, alpha=self.alpha / self.rank)
