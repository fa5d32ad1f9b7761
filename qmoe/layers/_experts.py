"""The experts of an MoE layer, stacked: SwiGLU networks of one size."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import SwiGLUClamp, Weight, check_form, quantize_gate_up, quantize_weight
from qmoe.layers._base import copy_of, frozen
from qmoe.layers._grouped_linear import QuantGroupedLinear

PROJECTIONS = ("gate_up_proj", "down_proj")
Biases = tuple[Tensor | None, Tensor | None]


class Experts(nn.Module):
    """What float and quantized experts have in common."""

    def __init__(
        self, num_experts: int, hidden_size: int, intermediate_size: int, clamp: SwiGLUClamp | None
    ) -> None:
        super().__init__()
        check_positive(
            num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        check_form("first", clamp)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.clamp = clamp

    def _weights(self) -> tuple[Weight, Weight]:
        raise NotImplementedError

    def _biases(self) -> Biases:
        raise NotImplementedError

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """``[T, H]``, ``[T, k]``, ``[T, k]`` -> ``[T, H]``; see `functional.experts`."""
        first, second = self._biases()
        return functional.experts(
            x,
            expert_ids,
            expert_weights,
            *self._weights(),
            gate_up_bias=first,
            down_bias=second,
            clamp=self.clamp,
        )

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}"
            + (", bias=True" if any(bias is not None for bias in self._biases()) else "")
            + (f", clamp={self.clamp}" if self.clamp else "")
        )


def _sizes(gate_up: Tensor, down: Tensor, biases: Biases) -> tuple[int, int, int]:
    count, hidden, inner = check_rank("down", down, "E", "H", "I")
    if gate_up.shape != (count, 2 * inner, hidden):
        raise ValueError(
            f"gate_up: expected shape [E, 2I, H] = {[count, 2 * inner, hidden]} to match down, "
            f"got {list(gate_up.shape)}"
        )
    for name, weight, bias in zip(("gate_up", "down"), (gate_up, down), biases, strict=True):
        check(name, weight, weight.shape, (*FLOATS, torch.float64), gate_up.device)
        check(f"{name}_bias", bias, weight.shape[:2], FLOATS, gate_up.device)
    return count, hidden, inner


class GroupedExperts(Experts):
    """Float, trainable experts, which `qmoe.quantize` turns into `QuantGroupedExperts`.

    Args:
        clamp: gpt-oss's form of SwiGLU, in place of ``silu(gate) * up``.

    Attributes:
        gate_up_proj: ``[E, 2I, H]``, the gate's rows first.
        down_proj: ``[E, H, I]``.
        gate_up_proj_bias, down_proj_bias: ``[E, 2I]`` and ``[E, H]``, or None.
    """

    gate_up_proj: nn.Parameter
    down_proj: nn.Parameter
    gate_up_proj_bias: nn.Parameter | None
    down_proj_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        clamp: SwiGLUClamp | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size, clamp)
        shapes = (2 * intermediate_size, hidden_size), (hidden_size, intermediate_size)
        for name, (n, k) in zip(PROJECTIONS, shapes, strict=True):
            weight = torch.empty(num_experts, n, k, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(weight))
            zeros = nn.Parameter(weight.new_zeros(num_experts, n)) if bias else None
            self.register_parameter(f"{name}_bias", zeros)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in zip(self._weights(), self._biases(), strict=True):
            bound = weight.shape[-1] ** -0.5  # as in nn.Linear
            nn.init.uniform_(weight, -bound, bound)
            if bias is not None:
                nn.init.zeros_(bias)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        clamp: SwiGLUClamp | None = None,
    ) -> GroupedExperts:
        """Experts with copies of these weights."""
        biases = gate_up_bias, down_bias
        layer = cls(*_sizes(gate_up, down, biases), clamp=clamp, device="meta")
        for name, weight, bias in zip(PROJECTIONS, (gate_up, down), biases, strict=True):
            layer.register_parameter(name, nn.Parameter(copy_of(weight)))
            if bias is not None:
                layer.register_parameter(f"{name}_bias", nn.Parameter(copy_of(bias)))
        return layer

    def _weights(self) -> tuple[Tensor, Tensor]:
        return self.gate_up_proj, self.down_proj

    def _biases(self) -> Biases:
        return self.gate_up_proj_bias, self.down_proj_bias


class QuantGroupedExperts(Experts):
    """Quantized experts. The whole pass, from sorting tokens to the weighted sum, is one call.

    Args:
        clamp: gpt-oss's form of SwiGLU, in place of ``silu(gate) * up``.
        dtype: of the biases.

    Attributes:
        gate_up_proj, down_proj: the two `QuantGroupedLinear` layers that hold weights and biases.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        scheme: str | Scheme = "w8a8",
        *,
        bias: bool = False,
        clamp: SwiGLUClamp | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size, clamp)

        def projection(k: int, n: int, parts: int) -> QuantGroupedLinear:
            layer = QuantGroupedLinear(num_experts, k, n, scheme=scheme, device="meta")
            layer._set_weight(QuantWeight.zeros((num_experts, n, k), scheme, device, parts=parts))
            if bias:
                layer.bias = frozen(torch.zeros(num_experts, n, device=device, dtype=dtype))
            return layer

        self.gate_up_proj = projection(hidden_size, 2 * intermediate_size, parts=2)
        self.down_proj = projection(intermediate_size, hidden_size, parts=1)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        scheme: str | Scheme = "w8a8",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        clamp: SwiGLUClamp | None = None,
    ) -> QuantGroupedExperts:
        """Quantize `gate_up`, ``[E, 2I, H]`` with the gate first, and `down`, ``[E, H, I]``."""
        _sizes(gate_up, down, biases := (gate_up_bias, down_bias))
        weights = quantize_gate_up(gate_up, scheme), quantize_weight(down, scheme)
        return cls._around(*weights, biases, clamp)

    @classmethod
    def _around(
        cls, gate_up: QuantWeight, down: QuantWeight, biases: Biases, clamp: SwiGLUClamp | None
    ) -> QuantGroupedExperts:
        count, hidden, inner = down.shape
        layer = cls(count, hidden, inner, gate_up.scheme, clamp=clamp, device="meta")
        layer.gate_up_proj = QuantGroupedLinear._around(gate_up, biases[0])
        layer.down_proj = QuantGroupedLinear._around(down, biases[1])
        return layer

    @property
    def scheme(self) -> Scheme:
        """That of `gate_up_proj`. A checkpoint may give `down_proj` another."""
        return self.gate_up_proj._scheme

    def _weights(self) -> tuple[QuantWeight, QuantWeight]:
        return self.gate_up_proj.quant_weight, self.down_proj.quant_weight

    def _biases(self) -> Biases:
        return self.gate_up_proj._parameters["bias"], self.down_proj._parameters["bias"]

    def __repr__(self) -> str:
        down = self.down_proj.scheme
        schemes = f"scheme={self.scheme}" + ("" if down == self.scheme else f", down_proj={down}")
        return f"{type(self).__name__}({self.extra_repr()}, {schemes})"
