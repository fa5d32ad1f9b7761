"""Replacing the float layers of a module by quantized ones."""

import functools
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight
from qmoe.functional._round import quantize_gate_up, quantize_weight
from qmoe.layers import LinearWeightQuant, QuantEmbedding, QuantGroupedExperts, SwiGLUQuant
from qmoe.layers._base import QuantModule, as_parameters
from qmoe.layers._experts import PROJECTIONS, Experts
from qmoe.layers._lora import LoRA
from qmoe.quantization._hf_experts import (
    in_qmoe_layout,
    is_hf_experts,
    projections,
    quantized_experts,
)
from qmoe.quantization._hf_models import hf_models_adjusted
from qmoe.quantization._plan import Plan, make_plan
from qmoe.quantization._report import QuantizeReport, parameter_bytes


def quantize(
    module: nn.Module, scheme: str | Scheme, *, skip: str | Iterable[str] = ()
) -> QuantizeReport:
    """Quantize the linear layers, embeddings and experts inside `module`, in place.

    Experts are `GroupedExperts`, the fused experts of transformers, or a list of modules named
    `experts`. If there are any, a 4-bit scheme applies to them, and the rest gets int8. Routers and
    norms stay in float, and tied weights stay tied. If anything fails, nothing is changed.

    Args:
        skip: shell-style patterns, such as ``"*.o_proj"``, for modules to leave in float along
            with everything inside them.
    """
    return carry_out(module, make_plan(module, Scheme.parse(scheme), skip))


def carry_out(
    root: nn.Module, plan: Plan, ready: Mapping[Tensor, QuantWeight] | None = None
) -> QuantizeReport:
    """Convert the layers of `plan`. `ready` is as for `converted`."""
    modules, before = dict(root.named_modules(remove_duplicate=False)), parameter_bytes(root)
    swap_modules(root, converted(modules, plan.schemes, rounded, ready))
    skipped = {
        name: plan.reasons.get(name, f"no quantized form of {type(child).__name__}")
        for name, child in modules.items()
        if name not in plan.schemes
        and not isinstance(child, QuantModule | SwiGLUQuant | LoRA)
        and any(p.ndim > 1 for p in child.parameters(recurse=False))
    }
    after = parameter_bytes(root)
    return QuantizeReport(
        converted=plan.schemes, skipped=skipped, bytes_before=before, bytes_after=after
    )


def quantized_layer(layer: nn.Module, *weights: QuantWeight) -> nn.Module:
    """The quantized counterpart of `layer`, around the weights that `matrices` names."""
    result: nn.Module
    if isinstance(layer, nn.Linear):
        result = LinearWeightQuant._around(weights[0], layer.bias)
    elif isinstance(layer, nn.Embedding):
        result = QuantEmbedding._around(weights[0], layer.weight.dtype)
    elif isinstance(layer, Experts):
        result = QuantGroupedExperts._around(weights[0], weights[1], layer._biases(), layer.clamp)
    else:
        result = quantized_experts(layer, *weights)
    return result.train(layer.training)


def matrices(layer: nn.Module) -> tuple[str, ...]:
    """The names of the weights that a convertible layer would have quantized."""
    if is_hf_experts(layer):
        return projections(layer)
    return PROJECTIONS if isinstance(layer, Experts) else ("weight",)


def laid_out(layer: nn.Module, matrix: str, weight: Tensor) -> Tensor:
    """A value for that matrix of `layer`, arranged as the quantized layer will hold it."""
    return in_qmoe_layout(layer, matrix, weight) if is_hf_experts(layer) else weight


def rounded(matrix: str, weight: Tensor, scheme: Scheme) -> QuantWeight:
    """Quantize the weight that has this name in its layer."""
    return (quantize_gate_up if matrix == PROJECTIONS[0] else quantize_weight)(weight, scheme)


def blank(matrix: str, weight: Tensor, scheme: Scheme) -> QuantWeight:
    """As `rounded`, for a weight whose values will come from elsewhere."""
    parts = 2 if matrix == PROJECTIONS[0] else 1
    return QuantWeight.zeros(weight.shape, scheme, weight.device, parts=parts)


def converted(
    modules: dict[str, nn.Module],
    schemes: dict[str, Scheme],
    encode: Callable[[str, Tensor, Scheme], QuantWeight],
    ready: Mapping[Tensor, QuantWeight] | None = None,
) -> dict[str, nn.Module]:
    """Quantized layers for the names in `schemes`. Shared modules and weights stay shared.

    Args:
        ready: weights that are encoded already, by the parameter that each one replaces.
    """
    known = {(id(old), new.scheme): as_parameters(new) for old, new in (ready or {}).items()}

    def weight_for(layer: nn.Module, matrix: str, scheme: Scheme) -> QuantWeight:
        weight = getattr(layer, matrix)
        if (key := (id(weight), scheme)) not in known:
            encoded = encode(matrix, laid_out(layer, matrix, weight), scheme)
            known[key] = as_parameters(encoded)
        return known[key]

    @functools.cache
    def layer_for(layer: nn.Module, scheme: Scheme) -> nn.Module:
        return quantized_layer(layer, *(weight_for(layer, m, scheme) for m in matrices(layer)))

    layers = {}
    for name, scheme in schemes.items():
        try:
            layers[name] = layer_for(modules[name], scheme)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return layers


def swap_modules(root: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    with hf_models_adjusted(root):
        for name, layer in layers.items():
            root.set_submodule(name, layer)
