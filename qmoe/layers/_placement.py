"""Dividing a model between a card and the CPU."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.devices import on_gpu, usable_device
from qmoe._runtime.memory import Device
from qmoe.layers._experts import Experts
from qmoe.layers._offloaded import (
    OffloadedExperts,
    check_threshold,
    input_device,
    offload,
    offloaded_class,
    restore,
)
from qmoe.layers._stepwise_experts import QuantStepwiseExperts

# For the cache, a prompt's activations and the graphs: so many bytes, and this share of the card.
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.1
_BUDGETS: dict[str, float | str] = {"cpu": 0, "auto": "auto"}


def offload_experts(
    module: nn.Module,
    device: Device = None,
    *,
    budget: float | str = 0,
    threshold: float | None = None,
) -> list[str]:
    """Keep the routed experts inside `module` on the CPU, and move all else to `device`.

    They become `OffloadedExperts`, in place, and never pass through the card. A later call
    divides the model anew.

    Args:
        device: such as "cuda". By default the rest stays where it is.
        budget: the bytes of experts that may be on the card, which the first layers get. "auto" is
            what is free there, less the rest of the model, two layers in transit, and for the
            cache and activations 1 GiB and a tenth of the card.
        threshold: as for `OffloadedExperts`.

    Returns:
        The names of the layers that are offloaded.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: expected an nn.Module, got {type(module).__name__}")
    if budget != "auto" and not (isinstance(budget, int | float) and budget >= 0):
        raise ValueError(f"budget: expected a number of bytes or 'auto', got {budget!r}")
    if budget and device is None:
        raise ValueError("budget: expected together with the device that it is for")
    check_threshold(threshold)
    target = None if device is None else usable_device(device)
    layers = _routed_experts(module)
    sizes = [_bytes(layer.parameters()) for layer in layers.values()]
    if isinstance(budget, str):
        budget = _room(module, sizes, target) if target and on_gpu(target) else math.inf

    offloaded = []
    for (name, layer), total in zip(layers.items(), itertools.accumulate(sizes), strict=True):
        if total > budget:
            offload(layer, input_device(layer), threshold)
            offloaded.append(name)
        elif isinstance(layer, OffloadedExperts):
            restore(layer)
    if target is not None:
        module.to(target)
    return offloaded


def budget_for(experts_device: object) -> float | str:
    """What a loader's `experts_device` means to `offload_experts`."""
    if (budget := _BUDGETS.get(str(experts_device))) is None:
        raise ValueError(f"experts_device: expected 'cpu', 'auto' or None, got {experts_device!r}")
    return budget


def _routed_experts(module: nn.Module) -> dict[str, Any]:
    kinds = Experts | QuantStepwiseExperts
    layers = {name: layer for name, layer in module.named_modules() if isinstance(layer, kinds)}
    if not layers:
        raise ValueError(
            f"module: this {type(module).__name__} has none of qmoe's experts; qmoe.quantize "
            "converts those of transformers"
        )
    for name, layer in layers.items():
        try:
            offloaded_class(layer)
        except TypeError as error:
            raise ValueError(f"{name or 'module'}: cannot be offloaded; {error}") from error
    return layers


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _room(module: nn.Module, sizes: list[int], card: torch.device) -> float:
    """The bytes that the card can spare for experts, whose layers have these `sizes`."""
    card = torch.empty(0, device=card).device  # with its index
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(card)
    absent = (t for t in (*module.parameters(), *module.buffers()) if t.device != card)
    left = free - _SPARE_BYTES - _SPARE_SHARE * total - _bytes(absent)
    return math.inf if left >= 0 else sum(sizes) + left - 2 * max(sizes)
