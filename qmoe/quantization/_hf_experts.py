"""Converting transformers' fused experts, which are known by their interface and not imported."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS
from qmoe.formats import QuantWeight
from qmoe.functional import NO_CLAMP, SwiGLUClamp, gate_first
from qmoe.layers import QuantGroupedExperts, QuantGroupedLinear, QuantStepwiseExperts
from qmoe.quantization._gates import swiglu_form

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")


def is_hf_experts(layer: Any) -> bool:
    """Whether `layer` holds float experts, and computes what the interface says of them."""
    if not all(hasattr(layer, name) for name in _INTERFACE):
        return False
    # A subclass inherits the flags, though its own forward may compute anything.
    origin = getattr(type(layer).forward, "__globals__", {}).get("__name__")
    own = dict(layer.named_parameters(recurse=False))
    return (
        origin == "transformers.integrations.moe"
        and own.keys() == set(_tensor_names(layer))  # already quantized ones have scales too
        and all(p.dtype in FLOATS and type(p.data) is Tensor for p in own.values())
        and not getattr(layer, "_is_expert_parallel", False)
    )


def projections(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def in_qmoe_layout(layer: Any, name: str, weight: Tensor) -> Tensor:
    """The matrix `name` as ``[E, N, K]``, with the gate's rows first if the fused pass runs it."""
    weight = weight.detach().mT if layer.is_transposed else weight.detach()
    if name == "gate_up_proj" and not layer.is_concatenated and fused_form(layer):
        return gate_first(weight)
    return weight.contiguous()


def biases_in_qmoe_layout(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    if not layer.has_bias:
        return None, None
    first, down = (getattr(layer, f"{name}_bias") for name in projections(layer))
    return gate_first(first) if not layer.is_concatenated and fused_form(layer) else first, down


def quantized_experts(layer: Any, first: QuantWeight, down: QuantWeight) -> nn.Module:
    """The counterpart of `layer`, around weights that were rounded from `in_qmoe_layout`."""
    names, biases = projections(layer), biases_in_qmoe_layout(layer)
    if clamp := fused_form(layer):
        return QuantGroupedExperts._around(
            first, down, biases, None if clamp == NO_CLAMP else clamp
        )

    steps = copy.copy(layer)  # the gate and the norm, without the float matrices
    steps._parameters, steps._modules = {}, dict(layer._modules)
    parts = map(QuantGroupedLinear._around, (first, down), biases)
    return QuantStepwiseExperts(steps, **dict(zip(names, parts, strict=True)))


def _tensor_names(layer: Any) -> list[str]:
    suffixes = ("", "_bias") if layer.has_bias else ("",)
    return [name + suffix for name in projections(layer) for suffix in suffixes]


def fused_form(layer: Any) -> SwiGLUClamp | None:
    """As `swiglu_form`. A gate with tensors of its own could change once it was evaluated."""
    has_state = len([*layer.parameters(), *layer.buffers()]) > len(_tensor_names(layer))
    if has_state or not layer.has_gate or getattr(layer, "has_post_expert_norm", False):
        return None

    def gate(u: Tensor, v: Tensor) -> Tensor:
        return layer._apply_gate(torch.stack([u, v], 1 if layer.is_concatenated else 2).flatten(1))

    return swiglu_form(gate, layer.down_proj.shape[1 if layer.is_transposed else 2])
