"""Low-rank adapters: small trainable matrices beside a weight that stays frozen, and packed."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from qmoe import functional
from qmoe._runtime.checks import check_choice, check_positive
from qmoe._runtime.memory import outside_inference_mode
from qmoe.functional import add_scaled
from qmoe.layers._experts import Experts, GroupedExperts, QuantGroupedExperts
from qmoe.layers._linear import LinearWeightQuant
from qmoe.layers._members import parameter, submodule
from qmoe.layers._offloaded import input_device

# A stack of the experts -> the prefixes that its factors may have: of all of it, or of a half.
_PREFIXES = {"gate_up_proj": ("gate_up", "gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


def expert_projections(experts: Experts) -> tuple[str, ...]:
    """The matrices of one expert, by their names in most checkpoints."""
    return ("gate_proj", "up_proj", "down_proj") if experts.gated else ("up_proj", "down_proj")


def check_lora_options(rank: int, alpha: float | None) -> None:
    check_positive(rank=rank)
    if alpha is not None and not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise ValueError(f"alpha: expected a finite number, got {alpha!r}")


def add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    """``y + scaling * x @ a.T @ b.T``, for `a` ``[r, K]`` and `b` ``[N, r]``."""
    low = functional.linear(x, a, out_dtype=torch.float32)
    return add_scaled(y, functional.linear(low, b), scaling)


def add_grouped_low_rank(
    y: Tensor, rows: Tensor, ends: Tensor, a: Tensor, b: Tensor, scaling: float, start: int = 0
) -> Tensor:
    """As `add_low_rank`, for rows sorted by expert, `a` ``[E, r, K]`` and `b` ``[E, N, r]``.

    Args:
        start: the first column of `y` to add to, if it has more than N.
    """
    update = functional.grouped_linear(functional.grouped_linear(rows, a, ends) * scaling, b, ends)
    if others := y.shape[-1] - update.shape[-1]:
        update = pad(update, (start, others - start))
    return update.add_(y)


class LoRA(nn.Module):
    """An adapter: a layer `base` whose weights act as ``W + alpha / rank * B @ A``."""

    base: nn.Module = submodule()

    def __init__(self, base: nn.Module, rank: int, alpha: float | None) -> None:
        super().__init__()
        check_lora_options(rank, alpha)
        self.base, self.rank = base, rank
        self.alpha = float(2 * rank if alpha is None else alpha)
        self.training = base.training

    def reset_parameters(self) -> None:
        """Draw A as `nn.Linear` does, and set B to zero, so that the adapter changes nothing.

        The base is left as it is.
        """
        for name, factor in self.named_parameters(recurse=False):
            bound = factor.shape[-1] ** -0.5
            if name.endswith("_B"):
                nn.init.zeros_(factor)
            else:
                nn.init.uniform_(factor, -bound, bound)

    def _add_factors(self, prefix: str, *shape: int) -> None:
        """Register an empty A and B for a weight ``[..., N, K]``."""
        (*stack, n, k), device = shape, input_device(self.base)
        with outside_inference_mode():
            for letter, size in (("A", (self.rank, k)), ("B", (n, self.rank))):
                factor = torch.empty((*stack, *size), dtype=torch.float32, device=device)
                self.register_parameter(f"{prefix}_{letter}", nn.Parameter(factor))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha:g}"


class LoRALinear(LoRA):
    """A linear layer with an adapter: ``base(x) + alpha / rank * x @ lora_A.T @ lora_B.T``.

    Args:
        base: a `LinearWeightQuant` or an `nn.Linear`.
        alpha: twice the rank by default.
    """

    lora_A: nn.Parameter = parameter()
    lora_B: nn.Parameter = parameter()

    def __init__(
        self, base: LinearWeightQuant | nn.Linear, rank: int = 8, alpha: float | None = None
    ) -> None:
        if not isinstance(base, LinearWeightQuant | nn.Linear):
            raise TypeError(f"base: expected a linear layer, got {type(base).__name__}")
        if getattr(base, "quant_scale", None) is not None:
            raise ValueError("base: expected a layer with a float output, got one with int8")
        super().__init__(base, rank, alpha)
        self.in_features, self.out_features = base.in_features, base.out_features
        self._add_factors("lora", base.out_features, base.in_features)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        """``[..., in_features]`` -> ``[..., out_features]``."""
        return add_low_rank(self.base(x), x, self.lora_A, self.lora_B, self.alpha / self.rank)


class LoRAExperts(LoRA):
    """Experts that each have an adapter on their projections.

    The adapters act inside the base's call, so a hook on the base sees their effect. A base with
    a forward of its own is refused, since that would not apply them.

    Args:
        base: `QuantGroupedExperts` or `GroupedExperts`.
        alpha: twice the rank by default.
        targets: some of "gate_proj", "up_proj" and "down_proj"; all by default. The others get no
            factors.

    Attributes:
        gate_up_A, gate_up_B: ``[E, rank, H]`` and ``[E, 2I, rank]``. If only one of gate and up is
            adapted, or there is no gate, they are `gate_A` and `gate_B` or `up_A` and `up_B`, with
            ``I`` rows.
        down_A, down_B: ``[E, rank, I]`` and ``[E, H, rank]``.
    """

    base: QuantGroupedExperts | GroupedExperts

    def __init__(
        self,
        base: QuantGroupedExperts | GroupedExperts,
        rank: int = 8,
        alpha: float | None = None,
        *,
        targets: str | Iterable[str] | None = None,
    ) -> None:
        if not isinstance(base, QuantGroupedExperts | GroupedExperts):
            raise TypeError(f"base: expected grouped experts, got {type(base).__name__}")
        _check_forward(base)
        super().__init__(base, rank, alpha)
        self.num_experts, self.hidden_size = base.num_experts, base.hidden_size
        known = expert_projections(base)
        wanted = (
            [targets] if isinstance(targets, str) else [*(known if targets is None else targets)]
        )
        for name in wanted or [""]:
            check_choice("targets", name, known)
        count, hidden, inner = base.num_experts, base.hidden_size, base.intermediate_size
        if first := [half for half in ("gate", "up") if f"{half}_proj" in wanted]:
            self._add_factors("_".join(first), count, len(first) * inner, hidden)
        if "down_proj" in wanted:
            self._add_factors("down", count, hidden, inner)
        self.reset_parameters()

    @property
    def targets(self) -> tuple[str, ...]:
        """The projections that are adapted."""
        prefixes = filter(None, map(self._prefix, self.base.projections))
        return tuple(f"{word}_proj" for prefix in prefixes for word in prefix.split("_"))

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """As the base's, but step by step, since the adapters act between the steps."""
        _check_forward(base := self.base)
        return base(x, expert_ids, expert_weights, adapter=self._adapt)

    def _prefix(self, projection: str) -> str | None:
        for prefix in _PREFIXES[projection]:
            if hasattr(self, f"{prefix}_A"):
                return prefix
        return None

    def _factors(self, projection: str) -> tuple[Tensor, Tensor, int] | None:
        """A and B for one of the base's stacks, and the first of its rows that they update."""
        if (prefix := self._prefix(projection)) is None:
            return None
        a, b = getattr(self, f"{prefix}_A"), getattr(self, f"{prefix}_B")
        return a, b, b.shape[1] if (projection, prefix) == ("gate_up_proj", "up") else 0

    def _adapt(self, projection: str, rows: Tensor, ends: Tensor, y: Tensor) -> Tensor:
        if (factors := self._factors(projection)) is None:
            return y
        a, b, start = factors
        return add_grouped_low_rank(y, rows, ends, a, b, self.alpha / self.rank, start)


_FORWARD = Experts.forward


def _check_forward(base: Experts) -> None:
    if type(base).forward is not _FORWARD or "forward" in base.__dict__:
        raise ValueError(
            f"base: this {type(base).__name__} has a forward of its own, which the adapters cannot "
            "act inside; use a forward hook, or wrap the LoRAExperts instead"
        )
