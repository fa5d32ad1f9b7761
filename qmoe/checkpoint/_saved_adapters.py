"""Adapters between a file of any format and a model."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._profile import differs, profile
from qmoe.checkpoint._settings import record_settings
from qmoe.checkpoint._tensors import name_some
from qmoe.layers import Experts, LoRA, LoRAExperts, expert_projections, replace_modules
from qmoe.lora import adaptable, adaptable_routers, adapter_for, adapters_of, install
from qmoe.quantization import smoothing_of


class SavedAdapter(NamedTuple):
    """One layer's adapter, as a file gives it.

    Attributes:
        targets: the projections of experts that are adapted, unless all are.
        factors: by the names of the adapter's parameters.
        profile: of the weight that it was trained on, if the file has it.
    """

    rank: int
    alpha: float
    targets: list[str] | None
    factors: dict[str, Tensor]
    profile: list[float] | None = None


def bases_of(module: nn.Module) -> dict[str, nn.Module]:
    """The layers that have an adapter or could take one, by name."""
    adapted = {name: adapter.base for name, adapter in adapters_of(module).items()}
    return adaptable(module) | adaptable_routers(module) | adapted


def some_targets(adapter: LoRA) -> list[str] | None:
    """The projections of experts that are adapted, unless all are."""
    if isinstance(adapter, LoRAExperts) and adapter.targets != expert_projections(adapter.base):
        return list(adapter.targets)
    return None


def factors_of(adapters: Mapping[str, LoRA]) -> dict[str, Tensor]:
    """Their parameters, by name."""
    factors: dict[str, Tensor] = {
        name: parameter
        for prefix, adapter in adapters.items()
        for name, parameter in adapter.named_parameters(prefix, recurse=False)
    }
    if empty := [name for name, factor in factors.items() if factor.is_meta]:
        raise ValueError(f"{name_some(empty)}: on the meta device; load the model's weights first")
    return factors


def describe_bases(adapters: Mapping[str, LoRA]) -> tuple[dict[str, list[float]], dict[str, Json]]:
    """The profiles and the settings by which a load knows the layers that they were trained on."""
    experts = {name: a.base for name, a in adapters.items() if isinstance(a.base, Experts)}
    return {name: profile(a.base) for name, a in adapters.items()}, record_settings(experts)


def apply(
    module: nn.Module, saved: dict[str, SavedAdapter], origin: object, lacks_experts: bool = False
) -> None:
    """Give `module` these adapters, which have its own names, or else change nothing.

    Args:
        lacks_experts: the file may lack experts that the same targets now reach.
    """
    present, bases = adapters_of(module), bases_of(module)
    extra = present.keys() - saved.keys()
    idle = {name: bases[name] for name in extra if lacks_experts and _is_idle(present[name])}
    if stale := extra - idle.keys():
        raise ValueError(
            f"{name_some(stale)}: adapted in the model but not in the file; "
            "call qmoe.remove_lora first"
        )

    by_base: dict[nn.Module, LoRA] = {}  # a shared layer shares its adapter
    adapters = {}
    for name, one in saved.items():
        adapter = present.get(name)
        if adapter is None or (adapter.rank, some_targets(adapter)) != (one.rank, one.targets):
            adapter = adapter_for(bases[name], one.rank, one.alpha, one.targets)
        adapters[name] = by_base.setdefault(bases[name], adapter)
    values = {f"{n}.{part}": t for n, one in saved.items() for part, t in one.factors.items()}
    copies = _copies(factors_of(adapters), values)

    if others := [n for n, one in saved.items() if one.profile and differs(bases[n], one.profile)]:
        warnings.warn(
            f"{origin}: was trained on other weights in {name_some(others)}, so results will be "
            "wrong. Calibration rescales channels unless it has smooth=False",
            stacklevel=3,
        )
    if idle:
        warnings.warn(
            f"{origin}: has no adapters for {name_some(idle)}, whose untrained ones are removed",
            stacklevel=3,
        )
        replace_modules(module, idle)
    with torch.no_grad():
        for factor, value in copies.items():
            factor.copy_(value)
    for name, adapter in adapters.items():
        adapter.alpha = float(saved[name].alpha)
    install(module, adapters)


def check_smoothing(
    module: nn.Module, saved: dict[str, SavedAdapter], origin: object, trained_on: Json
) -> None:
    """For a file without the profiles, by which `apply` can tell for each layer."""
    if not all(one.profile for one in saved.values()):
        experts = any("lora_A" not in one.factors for one in saved.values())
        present = smoothing_of(module, experts or "experts" in trained_on)
        warn_of_smoothing(origin, trained_on, present)


def warn_of_smoothing(origin: object, trained_on: Json, present: Json) -> None:
    """Warn if an adapter's mark of smoothing is not the model's."""
    if trained_on == present:
        return
    if trained_on:
        fault = "was trained on a smoothed model whose channels are scaled unlike this one's, so "
        advice = "load it into the checkpoint that it was trained on"
    else:
        fault = (
            "does not say that it was trained on smoothed weights, and calibration has rescaled "
            "this model's channels. Unless it was trained on these, "
        )
        advice = "calibrate with smooth=False"
    warnings.warn(f"{origin}: {fault}results will be wrong; {advice}", stacklevel=2)


def refuse_unknown(names: Iterable[str]) -> None:
    """Raise if there are any."""
    if names := list(names):
        raise ValueError(
            f"{name_some(names)}: in the file, but not layers that the model can adapt"
        )


def _copies(factors: dict[str, Tensor], values: dict[str, Tensor]) -> dict[Tensor, Tensor]:
    """The value for each parameter."""
    copies: dict[Tensor, Tensor] = {}
    for name, factor in factors.items():
        if (value := values.get(name)) is None:
            raise ValueError(f"{name}: missing from the checkpoint")
        if value.shape != factor.shape:
            raise ValueError(
                f"{name}: expected shape {list(factor.shape)}, got {list(value.shape)}"
            )
        if (first := copies.setdefault(factor, value)) is not value and not first.equal(value):
            raise ValueError(f"{name}: differs from its other copy, but the model shares the layer")
    if unused := values.keys() - factors.keys():
        raise ValueError(f"{name_some(unused)}: in the checkpoint but not in the model")
    return copies


def _is_idle(adapter: LoRA) -> bool:
    """Whether it is one of experts, and adds nothing yet."""
    factors = adapter.named_parameters(recurse=False)
    seconds = (factor for name, factor in factors if name.endswith("_B"))
    return isinstance(adapter, LoRAExperts) and not any(factor.any() for factor in seconds)
