"""An MoE block and the parts that stand around its experts."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.formats._scheme import Scheme
from qmoe.functional._checks import check_positive, check_rank
from qmoe.layers._base import copy_of
from qmoe.layers._linear import copy_projections, make_linear


class TopKRouter(nn.Module):
    """Picks each token's `top_k` experts, as `functional.route` does. It stays in float."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size, num_experts=num_experts, top_k=top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k: expected at most num_experts = {num_experts}, got {top_k}")
        self.hidden_size, self.num_experts = hidden_size, num_experts
        self.top_k, self.renormalize = top_k, renormalize
        self.weight = nn.Parameter(
            torch.empty(num_experts, hidden_size, device=device, dtype=dtype)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    @classmethod
    def from_float(cls, weight: Tensor, top_k: int, *, renormalize: bool = True) -> TopKRouter:
        """A router with a copy of `weight`, ``[E, H]``."""
        count, hidden = check_rank("weight", weight, "E", "H")
        layer = cls(hidden, count, top_k, renormalize=renormalize, device="meta")
        layer.weight = nn.Parameter(copy_of(weight))
        return layer

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``[..., H]`` -> expert ids and expert weights, both ``[..., top_k]``."""
        return functional.route(x, self.weight, self.top_k, renormalize=self.renormalize)

    def extra_repr(self) -> str:
        return (
            f"hidden_size={self.hidden_size}, num_experts={self.num_experts}, "
            f"top_k={self.top_k}, renormalize={self.renormalize}"
        )


class SwiGLUMLP(nn.Module):
    """``down_proj(silu(gate_proj(x)) * up_proj(x))``: a shared expert, or a dense layer."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        scheme: str | Scheme | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size, intermediate_size=intermediate_size)
        self.gate_proj = make_linear(hidden_size, intermediate_size, False, scheme, device, dtype)
        self.up_proj = make_linear(hidden_size, intermediate_size, False, scheme, device, dtype)
        self.down_proj = make_linear(intermediate_size, hidden_size, False, scheme, device, dtype)

    @classmethod
    def from_float(
        cls, gate: nn.Linear, up: nn.Linear, down: nn.Linear, *, scheme: str | Scheme | None = None
    ) -> SwiGLUMLP:
        """Copies of three projections, quantized if there is a scheme."""
        layer = cls(gate.in_features, gate.out_features, device="meta")
        copy_projections(layer, {"gate_proj": gate, "up_proj": up, "down_proj": down}, scheme)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


class MoEBlock(nn.Module):
    """``experts(x, *router(x))``, plus ``shared_experts(x)`` if there are any."""

    def __init__(
        self, router: nn.Module, experts: nn.Module, shared_experts: nn.Module | None = None
    ) -> None:
        super().__init__()
        # Ids beyond the experts mean "skip", so a larger router would lose tokens in silence.
        for size in ("num_experts", "hidden_size"):
            found, wanted = getattr(router, size, None), getattr(experts, size, None)
            if found and wanted and found != wanted:
                raise ValueError(
                    f"router: expected {size} = {wanted} like the experts, got {found}"
                )
        self.router, self.experts, self.shared_experts = router, experts, shared_experts

    def forward(self, x: Tensor) -> Tensor:
        """``[..., H]`` -> ``[..., H]``."""
        y = self.experts(x, *self.router(x))
        return y if self.shared_experts is None else y + self.shared_experts(x)
