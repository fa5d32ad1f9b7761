"""The matrices of a float layer, and their quantized forms."""

from torch import Tensor, nn

from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import quantize_gate_up, quantize_weight
from qmoe.layers import Experts
from qmoe.quantization._hf_experts import in_qmoe_layout, is_hf_experts, projections

_GATE_UP = "gate_up_proj"


def matrices(layer: nn.Module) -> tuple[str, ...]:
    """The names of the weights that a convertible layer would have quantized."""
    if is_hf_experts(layer):
        return projections(layer)
    return layer.projections if isinstance(layer, Experts) else ("weight",)


def laid_out(layer: nn.Module, matrix: str, weight: Tensor) -> Tensor:
    """A value for that matrix of `layer`, arranged as the quantized layer will hold it."""
    return in_qmoe_layout(layer, matrix, weight) if is_hf_experts(layer) else weight


def rounded(matrix: str, weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Quantize the weight that has this name in its layer."""
    return (quantize_gate_up if matrix == _GATE_UP else quantize_weight)(weight, scheme)


def blank(matrix: str, weight: Tensor, scheme: Scheme) -> QuantWeight:
    """As `rounded`, for a weight whose values will come from elsewhere."""
    parts = 2 if matrix == _GATE_UP else 1
    return QuantWeight.zeros(weight.shape, scheme, weight.device, parts=parts)
