"""Replacing the float layers of a module by quantized ones."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight
from qmoe.functional._round import quantize_gate_up, quantize_weight
from qmoe.layers import (
    GroupedExperts,
    Linear,
    LinearWeightQuant,
    MoEBlock,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantIndexerAttention,
    SwiGLUQuant,
    TopKRouter,
)
from qmoe.layers._base import QuantModule, as_parameters
from qmoe.layers._experts import PROJECTIONS, Experts
from qmoe.layers._lora import LoRA
from qmoe.quantization._report import QuantizeReport, parameter_bytes

# Exact types: a subclass may compute something else with its weight.
CONVERTIBLE = (nn.Linear, Linear, nn.Embedding, GroupedExperts)


def quantize(
    module: nn.Module, scheme: str | Scheme, *, skip: str | Iterable[str] = ()
) -> QuantizeReport:
    """Quantize the linear layers, embeddings and `GroupedExperts` inside `module`, in place.

    If the module has experts, a 4-bit scheme applies to them, and the rest gets int8. Routers and
    norms stay in float, and tied weights stay tied. If anything fails, nothing is changed.

    Args:
        skip: shell-style patterns, such as ``"*.o_proj"``, for modules to leave in float along
            with everything inside them.
    """
    scheme = Scheme.parse(scheme)
    modules = dict(module.named_modules(remove_duplicate=False))
    reasons = _reasons_to_leave(modules, [skip] if isinstance(skip, str) else list(skip))
    has_experts = any(isinstance(child, Experts) for child in modules.values())
    schemes = {
        name: scheme_for(child, scheme) if has_experts else scheme
        for name, child in modules.items()
        if type(child) in CONVERTIBLE and name not in reasons
    }
    if not schemes:
        raise ValueError(
            "module: found no float nn.Linear, nn.Embedding or GroupedExperts to quantize inside "
            f"this {type(module).__name__}; a single layer is converted with from_float"
        )

    before = parameter_bytes(module)
    swap_modules(module, converted(modules, schemes, rounded))
    skipped = {
        name: reasons.get(name, f"no quantized form of {type(child).__name__}")
        for name, child in modules.items()
        if name not in schemes
        and not isinstance(child, QuantModule | SwiGLUQuant | LoRA)
        and any(p.ndim > 1 for p in child.parameters(recurse=False))
    }
    return QuantizeReport(
        converted=schemes, skipped=skipped, bytes_before=before, bytes_after=parameter_bytes(module)
    )


def quantizable(module: nn.Module) -> set[str]:
    """The names of the float layers inside `module` that `quantize` would replace."""
    modules = dict(module.named_modules(remove_duplicate=False))
    reasons = _reasons_to_leave(modules, [])
    return {name for name, m in modules.items() if type(m) in CONVERTIBLE and name not in reasons}


def scheme_for(layer: nn.Module, scheme: Scheme) -> Scheme:
    """In an MoE model 4 bits are for the experts: the rest is small, and loses far more by them."""
    if scheme.bits == 8 or isinstance(layer, Experts):
        return scheme
    return replace(
        Scheme.parse("w8a16"), activations=scheme.activations, per_token=scheme.per_token
    )


def quantized_layer(layer: nn.Module, *weights: QuantWeight) -> nn.Module:
    """The quantized counterpart of `layer`, around the weights that `matrices` names."""
    result: nn.Module
    if isinstance(layer, nn.Linear):
        result = LinearWeightQuant._around(weights[0], layer.bias)
    elif isinstance(layer, nn.Embedding):
        result = QuantEmbedding._around(weights[0], layer.weight.dtype)
    else:
        assert isinstance(layer, Experts)
        result = QuantGroupedExperts._around(weights[0], weights[1], layer._biases(), layer.clamp)
    return result.train(layer.training)


def matrices(layer: nn.Module) -> tuple[str, ...]:
    """The names of the weights that a convertible layer would have quantized."""
    return PROJECTIONS if isinstance(layer, Experts) else ("weight",)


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
) -> dict[str, nn.Module]:
    """Quantized layers for the names in `schemes`. Shared modules and weights stay shared."""

    @functools.cache
    def weight_for(matrix: str, weight: Tensor, scheme: Scheme) -> QuantWeight:
        return as_parameters(encode(matrix, weight, scheme))

    @functools.cache
    def layer_for(layer: nn.Module, scheme: Scheme) -> nn.Module:
        return quantized_layer(
            layer, *(weight_for(m, getattr(layer, m), scheme) for m in matrices(layer))
        )

    layers = {}
    for name, scheme in schemes.items():
        try:
            layers[name] = layer_for(modules[name], scheme)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
    return layers


def swap_modules(root: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        root.set_submodule(name, layer)


def _reasons_to_leave(modules: dict[str, nn.Module], skip: list[str]) -> dict[str, str]:
    reasons = {}

    def leave(tree: nn.Module, reason: str) -> None:
        inside = set(tree.modules())
        reasons.update({name: reason for name, child in modules.items() if child in inside})

    for child in modules.values():
        if isinstance(child, TopKRouter):
            leave(child, "a router")
        elif isinstance(child, MoEBlock):
            leave(child.router, "a router")
            if child.shared_expert_gate is not None:
                leave(child.shared_expert_gate, "a router")
        elif isinstance(child, QuantIndexerAttention):
            leave(child.indexer.weights_proj, "it weighs the indexer's heads")
        elif isinstance(child, nn.TransformerEncoderLayer):
            leave(child, "torch reads these weights directly")
        elif isinstance(child, nn.Embedding) and child.max_norm is not None:
            leave(child, "it has a max_norm")
        elif type(child) in CONVERTIBLE and (child._forward_hooks or child._forward_pre_hooks):
            leave(child, "it has forward hooks, which would be lost")
        elif type(child) in CONVERTIBLE and "forward" in vars(child):
            leave(child, "its forward was replaced, and that would be lost")
        # A plain nn.Linear beside experts, with an output for each of them, is their router.
        counts = [part.num_experts for part in child.children() if isinstance(part, Experts)]
        for part in child.children() if counts else ():
            if isinstance(part, nn.Linear) and part.out_features in counts:
                leave(part, "a router")

    for pattern in skip:
        if not (
            matches := [child for name, child in modules.items() if fnmatchcase(name, pattern)]
        ):
            raise ValueError(f"skip: no module's name matches {pattern!r}")
        for child in matches:
            leave(child, "skipped on request")
    reasons.setdefault("", "only the modules inside the model are replaced")
    return reasons
