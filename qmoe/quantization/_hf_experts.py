"""Reading transformers' fused experts, which are known by their interface and not imported."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS
from qmoe.functional import gate_first
from qmoe.quantization._activations import Activation, recognize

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
    if name == "gate_up_proj" and not layer.is_concatenated and fused_activation(layer):
        return gate_first(weight)
    return weight.contiguous()


def biases_in_qmoe_layout(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    if not layer.has_bias:
        return None, None
    first, down = (getattr(layer, f"{name}_bias") for name in projections(layer))
    regrouped = not layer.is_concatenated and layer.has_gate and fused_activation(layer)
    return gate_first(first) if regrouped else first, down


def without_matrices(layer: Any) -> nn.Module:
    """A copy of `layer` that holds only its gate, activation and norm."""
    steps = copy.copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict | set):  # its children and its hooks are its own
            vars(steps)[name] = copy.copy(value)
    steps._parameters = {}
    return steps


def _tensor_names(layer: Any) -> list[str]:
    suffixes = ("", "_bias") if layer.has_bias else ("",)
    return [name + suffix for name in projections(layer) for suffix in suffixes]


def fused_activation(layer: Any) -> Activation | None:
    """What lies between the projections of `layer`, if the fused pass computes just that."""
    # A gate with tensors of its own could change once it was evaluated.
    has_state = len([*layer.parameters(), *layer.buffers()]) > len(_tensor_names(layer))
    if has_state or getattr(layer, "has_post_expert_norm", False):
        return None
    width = layer.down_proj.shape[1 if layer.is_transposed else 2]
    if not layer.has_gate:
        return recognize(lambda u, v: layer.act_fn(u.clone()), width, gated=False)

    def gate(u: Tensor, v: Tensor) -> Tensor:
        return layer._apply_gate(torch.stack([u, v], 1 if layer.is_concatenated else 2).flatten(1))

    found = recognize(gate, width, gated=True)
    # In weight files, alternating rows are regrouped for SwiGLU alone, and nothing marks which.
    return found if found and (layer.is_concatenated or found.name == "silu") else None
