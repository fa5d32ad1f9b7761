"""The experts of an MoE layer, stacked: SwiGLU networks of one size."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight
from qmoe.functional._checks import FLOATS, check, check_positive, check_rank
from qmoe.functional._round import quantize_weight
from qmoe.layers._base import copy_of
from qmoe.layers._grouped_linear import QuantGroupedLinear


class Experts(nn.Module):
    """The sizes that float and quantized experts have in common."""

    def __init__(self, num_experts: int, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        check_positive(
            num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}"
        )


def _sizes(gate_up: Tensor, down: Tensor) -> tuple[int, int, int]:
    count, hidden, inner = check_rank("down", down, "E", "H", "I")
    if gate_up.shape != (count, 2 * inner, hidden):
        raise ValueError(
            f"gate_up: expected shape [E, 2I, H] = {[count, 2 * inner, hidden]} to match down, "
            f"got {list(gate_up.shape)}"
        )
    for name, weight in (("gate_up", gate_up), ("down", down)):
        check(name, weight, weight.shape, (*FLOATS, torch.float64), gate_up.device)
    return count, hidden, inner


class GroupedExperts(Experts):
    """Float, trainable experts, which `qmoe.quantize` turns into `QuantGroupedExperts`.

    Attributes:
        gate_up_proj: ``[E, 2I, H]``, the gate's rows first.
        down_proj: ``[E, H, I]``.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size)

        def weight(n: int, k: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, n, k, device=device, dtype=dtype))

        self.gate_up_proj = weight(2 * intermediate_size, hidden_size)
        self.down_proj = weight(hidden_size, intermediate_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            bound = weight.shape[-1] ** -0.5  # as in nn.Linear
            nn.init.uniform_(weight, -bound, bound)

    @classmethod
    def from_float(cls, gate_up: Tensor, down: Tensor) -> GroupedExperts:
        """Experts with copies of these weights."""
        layer = cls(*_sizes(gate_up, down), device="meta")
        layer.gate_up_proj = nn.Parameter(copy_of(gate_up))
        layer.down_proj = nn.Parameter(copy_of(down))
        return layer

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """``[T, H]``, ``[T, k]``, ``[T, k]`` -> ``[T, H]``; see `functional.experts`."""
        return functional.experts(x, expert_ids, expert_weights, self.gate_up_proj, self.down_proj)


class QuantGroupedExperts(Experts):
    """Quantized experts. The whole pass, from sorting tokens to the weighted sum, is one call.

    Attributes:
        gate_up_proj, down_proj: the two `QuantGroupedLinear` layers that hold the weights.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        scheme: str | Scheme = "w8a8",
        *,
        device: Device = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size)

        def projection(k: int, n: int) -> QuantGroupedLinear:
            return QuantGroupedLinear(num_experts, k, n, scheme=scheme, device=device)

        self.gate_up_proj = projection(hidden_size, 2 * intermediate_size)
        self.down_proj = projection(intermediate_size, hidden_size)

    @classmethod
    def from_float(
        cls, gate_up: Tensor, down: Tensor, scheme: str | Scheme = "w8a8"
    ) -> QuantGroupedExperts:
        """Quantize `gate_up`, ``[E, 2I, H]`` with the gate first, and `down`, ``[E, H, I]``."""
        _sizes(gate_up, down)
        return cls._around(quantize_weight(gate_up, scheme), quantize_weight(down, scheme))

    @classmethod
    def _around(cls, gate_up: QuantWeight, down: QuantWeight) -> QuantGroupedExperts:
        count, hidden, inner = down.shape
        layer = cls(count, hidden, inner, gate_up.scheme, device="meta")
        layer.gate_up_proj._set_weight(gate_up)
        layer.down_proj._set_weight(down)
        return layer

    @property
    def scheme(self) -> Scheme:
        return self.gate_up_proj._scheme

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """``[T, H]``, ``[T, k]``, ``[T, k]`` -> ``[T, H]``; see `functional.experts`."""
        gate_up, down = self.gate_up_proj, self.down_proj
        if gate_up._parameters["bias"] is not None or down._parameters["bias"] is not None:
            raise ValueError("bias: expected None, since the fused expert pass adds none")
        return functional.experts(
            x, expert_ids, expert_weights, gate_up.quant_weight, down.quant_weight
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()}, scheme={self.scheme})"
