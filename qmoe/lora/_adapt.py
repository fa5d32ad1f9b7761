"""Putting LoRA adapters on a whole model, and taking them off."""

from collections.abc import Iterable

from torch import nn

from qmoe._runtime.checks import prefixed
from qmoe._runtime.modules import uncompiled
from qmoe._runtime.reads import direct_reads
from qmoe.layers import (
    GroupedExperts,
    LatentAttention,
    LightningIndexer,
    Linear,
    LinearWeightQuant,
    LoRA,
    LoRAExperts,
    LoRALinear,
    LoRARouter,
    MoEBlock,
    QuantGroupedExperts,
    TopKRouter,
    check_lora_options,
    plain_class,
    replace_modules,
)
from qmoe.lora._targets import match_targets

_EXPERTS = (QuantGroupedExperts, GroupedExperts)
_ADAPTABLE = (nn.Linear, Linear, LinearWeightQuant, *_EXPERTS)


def add_lora(
    module: nn.Module,
    rank: int = 8,
    alpha: float | None = None,
    *,
    targets: str | Iterable[str] | None = None,
) -> list[nn.Parameter]:
    """Wrap the linear layers and experts inside `module` in adapters, and freeze all else.

    Args:
        alpha: each update is multiplied by ``alpha / rank``. It is twice the rank by default.
        targets: shell-style patterns for the layers' names, such as ``"*.q_proj"``. Routed
            experts match as a whole, or by projection: ``"*.gate_proj"`` or ``"*.w1"``, and so on.
            By default all layers are adapted but routers, indexers, `kv_b_proj`, `lm_head`, and
            those whose weight the model reads directly.

    Returns:
        The new parameters, for an optimizer.
    """
    check_lora_options(rank, alpha)
    layers = adaptable(module := uncompiled(module))
    if targets is None:
        left = {
            part for m in module.modules() if isinstance(m, MoEBlock) for part in m.router.modules()
        }
        left.update(direct_reads(module, set(layers.values())))
        names: dict[str, set[str]] = {
            n: set() for n, m in layers.items() if m not in left and not n.endswith("lm_head")
        }
    else:
        names = match_targets(module, layers, targets)
    if not names:
        raise ValueError(
            f"module: found no layer that can take an adapter in this {type(module).__name__}"
        )

    projections: dict[nn.Module, set[str]] = {}
    for name, named in names.items():
        projections.setdefault(layers[name], set()).update(named)
    by_layer: dict[nn.Module, LoRA] = {}  # a shared layer shares its adapter
    for name in names:
        if (layer := layers[name]) not in by_layer:
            with prefixed(f"{name}: "):
                by_layer[layer] = adapter_for(layer, rank, alpha, projections[layer] or None)
    adapters = {name: by_layer[layers[name]] for name in names}
    install(module, adapters)
    return [p for a in dict.fromkeys(adapters.values()) for p in a.parameters(recurse=False)]


def remove_lora(module: nn.Module) -> None:
    """Take all adapters off, which leaves the layers as they were, though frozen."""
    replace_modules(module, {name: adapter.base for name, adapter in adapters_of(module).items()})


def adapters_of(module: nn.Module) -> dict[str, LoRA]:
    """The adapters inside `module`, by name."""
    if isinstance(module, LoRA):
        raise ValueError("module: expected a model around the adapter, such as an nn.Sequential")
    modules = module.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, LoRA)}


def adaptable(module: nn.Module) -> dict[str, nn.Module]:
    """The layers inside `module` that have no adapter, and whose output one could change."""
    unfit: set[nn.Module] = {adapter.base for adapter in adapters_of(module).values()}
    for layer in module.modules():
        if isinstance(layer, LatentAttention):
            unfit.add(layer.kv_b_proj)
        elif isinstance(layer, LightningIndexer):
            unfit |= set(layer.modules())
        elif isinstance(layer, nn.TransformerEncoderLayer):
            unfit |= set(layer.modules())  # torch reads these weights directly
    return {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if name
        and plain_class(layer) in _ADAPTABLE
        and layer not in unfit
        and getattr(layer, "quant_scale", None) is None
    }


def adaptable_routers(module: nn.Module) -> dict[str, nn.Module]:
    """The routers inside `module` that have no adapter, other than plain linear layers."""
    adapted = {part for adapter in adapters_of(module).values() for part in adapter.modules()}
    return {
        name: layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if name and layer not in adapted and _is_router(layer)
    }


def _is_router(layer: nn.Module) -> bool:
    """transformers' routers have no class in common."""
    named = isinstance(layer, TopKRouter) or type(layer).__name__.endswith(("Router", "Gate"))
    weight = layer._parameters.get("weight")
    return named and weight is not None and weight.ndim == 2 and weight.is_floating_point()


def adapter_for(
    layer: nn.Module, rank: int, alpha: float | None, targets: Iterable[str] | None = None
) -> LoRA:
    """A new adapter for an adaptable layer or router. `targets` applies to experts."""
    if isinstance(layer, _EXPERTS):
        return LoRAExperts(layer, rank, alpha, targets=targets)
    if _is_router(layer):
        return LoRARouter(layer, rank, alpha)
    assert isinstance(layer, LinearWeightQuant | nn.Linear)
    return LoRALinear(layer, rank, alpha)


def install(module: nn.Module, adapters: dict[str, LoRA]) -> None:
    """Put the adapters in place, and freeze all else."""
    replace_modules(module, adapters)
    for layer in module.modules():
        for parameter in () if isinstance(layer, LoRA) else layer.parameters(recurse=False):
            parameter.requires_grad_(False)
