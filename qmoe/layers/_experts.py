"""The experts of an MoE layer, stacked: feed-forward networks of one size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check, check_positive, check_rank
from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import (
    SwiGLUClamp,
    Weight,
    activate,
    check_activation,
    quantize_gate_up,
    quantize_weight,
)
from qmoe.layers._base import check_bias, check_quant_weight, copy_bias, copy_of
from qmoe.layers._grouped_linear import QuantGroupedLinear, can_fuse
from qmoe.layers._hooks import has_global_hooks
from qmoe.layers._members import parameter, reset_submodules, submodule

PROJECTIONS = ("gate_up_proj", "down_proj")
_UNGATED_PROJECTIONS = ("up_proj", "down_proj")

Biases = tuple[Tensor | None, Tensor | None]
Operands = tuple[Weight, Weight, Tensor | None, Tensor | None]
Adapter = Callable[[str, Tensor, Tensor, Tensor], Tensor]


class Experts(nn.Module):
    """What float and quantized experts have in common."""

    # For pickled layers that lack them.
    activation = "silu"
    gated = True
    # Whether the transformers layer that this replaced had its gate and up rows alternating. Here
    # the gate's come first, so an adapter in that layer's layout must be regrouped.
    was_interleaved = False

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        clamp: SwiGLUClamp | None,
        activation: str,
        gated: bool,
    ) -> None:
        super().__init__()
        check_positive(
            num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        check_activation(activation, gated, clamp)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.clamp, self.activation, self.gated = clamp, activation, bool(gated)

    @property
    def projections(self) -> tuple[str, str]:
        """The names of the two projections: "gate_up_proj" or "up_proj", and "down_proj"."""
        return PROJECTIONS if self.gated else _UNGATED_PROJECTIONS

    def _shapes(self) -> dict[str, tuple[int, int, int]]:
        """Each projection's ``[E, N, K]``."""
        count, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        first, down = self.projections
        rows = 2 * inner if self.gated else inner
        return {first: (count, rows, hidden), down: (count, hidden, inner)}

    def _weights(self) -> tuple[Weight, Weight]:
        raise NotImplementedError

    def _biases(self) -> Biases:
        raise NotImplementedError

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        """Apply one projection to rows that are sorted by expert."""
        raise NotImplementedError

    def _operands(self) -> Operands | None:
        """The weights and biases for the fused call, or None if that would bypass something."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        adapter: Adapter | None = None,
    ) -> Tensor:
        """``[..., H]``, ``[..., k]``, ``[..., k]`` -> ``[..., H]``; see `functional.experts`.

        Args:
            adapter: how `LoRAExperts` acts between the steps. It gets a projection's name, its fp32
                rows, their group list and its output, and returns the output to use.
        """
        if adapter is not None or (operands := self._operands()) is None:
            return self._stepwise(x, expert_ids, expert_weights, adapter)
        return self._fused(operands, x, expert_ids, expert_weights)

    def _fused(self, operands: Operands, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        first, down, first_bias, down_bias = operands
        return functional.experts(
            x,
            ids,
            weights,
            first,
            down,
            gate_up_bias=first_bias,
            down_bias=down_bias,
            clamp=self.clamp,
            activation=self.activation,
            gated=self.gated,
        )

    def _stepwise(self, x: Tensor, ids: Tensor, weights: Tensor, adapter: Adapter | None) -> Tensor:
        first, down = self.projections
        # A user's hook or projection is promised fp32 rows.
        own = self._operands() is not None
        dtype = functional.dtype_between_steps(x) if own else torch.float32

        def project(name: str, rows: Tensor, ends: Tensor) -> Tensor:
            y = self._project(name, rows if dtype == torch.float32 else rows.to(dtype), ends)
            y = y if dtype == torch.float32 else y.float()
            return y if adapter is None else adapter(name, rows, ends, y)

        def network(rows: Tensor, ends: Tensor) -> Tensor:
            h = project(first, rows.float(), ends)
            return project(down, activate(h, self.activation, self.gated, self.clamp), ends)

        run = functional.sort_run_and_mix if own else functional.stepwise_experts
        # Cast before they are repeated, the tokens take one small pass instead of a large one.
        wide = x.to(dtype) if getattr(x, "dtype", None) in FLOATS else x
        return run(wide, ids, weights, self.num_experts, network).to(x.dtype)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}"
            + (", bias=True" if any(bias is not None for bias in self._biases()) else "")
            + (f", clamp={self.clamp}" if self.clamp else "")
            + ("" if self.activation == "silu" else f", activation={self.activation!r}")
            + ("" if self.gated else ", gated=False")
        )


def _check_shapes(gate_up: tuple[int, ...], down: tuple[int, ...], gated: bool) -> None:
    count, hidden, inner = down
    if gate_up != (expected := (count, 2 * inner if gated else inner, hidden)):
        raise ValueError(
            f"gate_up: expected shape [E, {'2I' if gated else 'I'}, H] = {list(expected)} to match "
            f"down{'' if gated else ' without a gate'}, got {list(gate_up)}"
        )


def _check_floats(gate_up: Tensor, down: Tensor, biases: Biases, gated: bool) -> torch.Size:
    """Check float weights and their biases, and return ``[E, H, I]``."""
    sizes = check_rank("down", down, "E", "H", "I")
    _check_shapes(gate_up.shape, sizes, gated)
    for name, weight, bias in zip(("gate_up", "down"), (gate_up, down), biases, strict=True):
        check(name, weight, weight.shape, (*FLOATS, torch.float64), gate_up.device)
        check(f"{name}_bias", bias, weight.shape[:2], FLOATS, gate_up.device)
    return sizes


class GroupedExperts(Experts):
    """Float, trainable experts, which `qmoe.quantize` turns into `QuantGroupedExperts`.

    Each computes ``down(activation(gate(x)) * up(x))``, or ungated ``down(activation(up(x)))``.

    Args:
        clamp: gpt-oss's form of SwiGLU, in place of ``silu(gate) * up``.
        activation: "silu", "gelu", "gelu_tanh" or "relu2", the square of ReLU.
        gated: whether there is a gate.

    Attributes:
        gate_up_proj: ``[E, 2I, H]``, the gate's rows first.
        up_proj: ``[E, I, H]``, in its place if there is no gate.
        down_proj: ``[E, H, I]``.
        gate_up_proj_bias, up_proj_bias, down_proj_bias: ``[E, 2I]``, ``[E, I]`` and ``[E, H]``, or
            None.
    """

    gate_up_proj: nn.Parameter = parameter()
    up_proj: nn.Parameter = parameter()
    down_proj: nn.Parameter = parameter()
    gate_up_proj_bias: nn.Parameter | None = parameter()
    up_proj_bias: nn.Parameter | None = parameter()
    down_proj_bias: nn.Parameter | None = parameter()

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        clamp: SwiGLUClamp | None = None,
        activation: str = "silu",
        gated: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size, clamp, activation, gated)
        for name, shape in self._shapes().items():
            weight = torch.empty(shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(weight))
            zeros = nn.Parameter(weight.new_zeros(shape[:2])) if bias else None
            self.register_parameter(f"{name}_bias", zeros)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights as `nn.Linear` does, and set the biases to zero."""
        for weight, bias in zip(self._weights(), self._biases(), strict=True):
            bound = weight.shape[-1] ** -0.5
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
        activation: str = "silu",
        gated: bool = True,
    ) -> GroupedExperts:
        """Experts with copies of these weights. Without a gate, `gate_up` is ``[E, I, H]``."""
        sizes = _check_floats(gate_up, down, biases := (gate_up_bias, down_bias), gated)
        layer = cls(*sizes, clamp=clamp, activation=activation, gated=gated, device="meta")
        for name, weight, bias in zip(layer.projections, (gate_up, down), biases, strict=True):
            layer.register_parameter(name, nn.Parameter(copy_of(weight)))
            if bias is not None:
                layer.register_parameter(f"{name}_bias", nn.Parameter(copy_of(bias)))
        return layer

    def _weights(self) -> tuple[Tensor, Tensor]:
        return self.gate_up_proj if self.gated else self.up_proj, self.down_proj

    def _biases(self) -> Biases:
        return self.gate_up_proj_bias if self.gated else self.up_proj_bias, self.down_proj_bias

    def _operands(self) -> Operands:
        return self._weights() + self._biases()

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
        return functional.grouped_linear(rows, weight, ends, bias)


class QuantGroupedExperts(Experts):
    """Quantized experts. The whole pass, from sorting tokens to the weighted sum, is one call.

    If a projection has a hook, a replaced forward or another class, the pass goes step by step and
    calls it, with fp32 rows that are sorted by expert and their group list.

    Args:
        clamp, activation, gated: as for `GroupedExperts`.
        dtype: of the biases.

    Attributes:
        gate_up_proj, down_proj: the two `QuantGroupedLinear` layers that hold weights and biases.
        up_proj: in place of `gate_up_proj`, if there is no gate.
    """

    gate_up_proj: QuantGroupedLinear = submodule()
    up_proj: QuantGroupedLinear = submodule()
    down_proj: QuantGroupedLinear = submodule()

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        scheme: str | Scheme = "w8a8",
        *,
        bias: bool = False,
        clamp: SwiGLUClamp | None = None,
        activation: str = "silu",
        gated: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_experts, hidden_size, intermediate_size, clamp, activation, gated)
        for name, shape in self._shapes().items():
            parts = 2 if name == "gate_up_proj" else 1
            weight = QuantWeight.zeros(shape, scheme, device, parts=parts)
            zeros = torch.zeros(shape[:2], device=device, dtype=dtype) if bias else None
            self.add_module(name, QuantGroupedLinear.from_quant_weight(weight, zeros))

    def reset_parameters(self) -> None:
        """Make the weights and the biases zero, as they are in a new layer."""
        reset_submodules(self)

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
        activation: str = "silu",
        gated: bool = True,
    ) -> QuantGroupedExperts:
        """Quantize `gate_up`, ``[E, 2I, H]`` with the gate first, and `down`, ``[E, H, I]``.

        Without a gate, `gate_up` is ``[E, I, H]``.
        """
        check_activation(activation, gated, clamp)
        _check_floats(gate_up, down, (gate_up_bias, down_bias), gated)
        return cls.from_quant_weight(
            (quantize_gate_up if gated else quantize_weight)(gate_up, scheme),
            quantize_weight(down, scheme),
            gate_up_bias=copy_bias(gate_up_bias),
            down_bias=copy_bias(down_bias),
            clamp=clamp,
            activation=activation,
            gated=gated,
        )

    @classmethod
    def from_quant_weight(
        cls,
        gate_up: QuantWeight,
        down: QuantWeight,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        clamp: SwiGLUClamp | None = None,
        activation: str = "silu",
        gated: bool = True,
    ) -> QuantGroupedExperts:
        """Experts that share the tensors of these weights and biases, shaped as for `from_float`.

        The two weights may have different schemes.
        """
        rows, parts = ("2I", 2) if gated else ("I", 1)
        first = check_quant_weight("gate_up", gate_up, "E", rows, "H", max_parts=parts)
        count, hidden, inner = sizes = check_quant_weight("down", down, "E", "H", "I")
        biases, device = (gate_up_bias, down_bias), gate_up.codes.device
        if down.codes.device != device:
            raise ValueError(f"down: expected on {device}, like gate_up, got {down.codes.device}")
        _check_shapes(first, sizes, gated)
        check_bias("gate_up_bias", gate_up_bias, gate_up.codes, first)
        check_bias("down_bias", down_bias, down.codes, sizes)
        form: dict[str, Any] = {"clamp": clamp, "activation": activation, "gated": gated}
        layer = cls(count, hidden, inner, gate_up.scheme, **form, device="meta")
        for name, weight, bias in zip(layer.projections, (gate_up, down), biases, strict=True):
            layer.add_module(name, QuantGroupedLinear.from_quant_weight(weight, bias))
        return layer

    @property
    def scheme(self) -> Scheme:
        """That of the first projection. `down_proj` may have another."""
        return self._layers()[0]._scheme

    def _layers(self) -> tuple[QuantGroupedLinear, QuantGroupedLinear]:
        return self.gate_up_proj if self.gated else self.up_proj, self.down_proj

    def _weights(self) -> tuple[QuantWeight, QuantWeight]:
        first, down = self._layers()
        return first.quant_weight, down.quant_weight

    def _biases(self) -> Biases:
        first, down = self._layers()
        return getattr(first, "bias", None), getattr(down, "bias", None)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        return getattr(self, name)(rows, ends)

    def _operands(self) -> Operands | None:
        first, down = self._layers()
        if has_global_hooks() or not (can_fuse(first) and can_fuse(down)):
            return None
        return first.quant_weight, down.quant_weight, first.bias, down.bias

    def __repr__(self) -> str:
        if any(type(layer) is not QuantGroupedLinear for layer in self._layers()):
            return super().__repr__()
        down = self.down_proj.scheme
        schemes = f"scheme={self.scheme}" + ("" if down == self.scheme else f", down_proj={down}")
        return f"{type(self).__name__}({self.extra_repr()}, {schemes})"
