"""Converting float experts, whether they are qmoe's or transformers'."""

from torch import Tensor, nn

from qmoe.formats import QuantWeight
from qmoe.functional import NO_CLAMP
from qmoe.layers import (
    Experts,
    QuantGroupedExperts,
    QuantGroupedLinear,
    QuantStepwiseExperts,
    copy_bias,
)
from qmoe.quantization._activations import Activation
from qmoe.quantization._hf_experts import (
    biases_in_qmoe_layout,
    fused_activation,
    projections,
    without_matrices,
)


def activation_of(layer: nn.Module) -> Activation | None:
    """What lies between its projections, or None if the fused pass cannot compute that."""
    if not isinstance(layer, Experts):
        return fused_activation(layer)
    clamp = None if layer.clamp == NO_CLAMP else layer.clamp
    return Activation(layer.activation, layer.gated, clamp)


def biases_of(layer: nn.Module) -> tuple[Tensor | None, Tensor | None]:
    """Those of its two projections, arranged as the quantized layer will hold them."""
    return layer._biases() if isinstance(layer, Experts) else biases_in_qmoe_layout(layer)


def quantized_experts(layer: nn.Module, first: QuantWeight, down: QuantWeight) -> nn.Module:
    """The counterpart of `layer`, from weights that were rounded from `laid_out`."""
    first_bias, down_bias = map(copy_bias, biases_of(layer))
    if activation := activation_of(layer):
        experts = QuantGroupedExperts.from_quant_weight(
            first,
            down,
            gate_up_bias=first_bias,
            down_bias=down_bias,
            clamp=activation.clamp,
            activation=activation.name,
            gated=activation.gated,
        )
        experts.was_interleaved = activation.gated and not getattr(layer, "is_concatenated", True)
        return experts
    parts = map(QuantGroupedLinear.from_quant_weight, (first, down), (first_bias, down_bias))
    named = dict(zip(projections(layer), parts, strict=True))
    return QuantStepwiseExperts(without_matrices(layer), **named)
