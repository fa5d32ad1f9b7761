"""Replacing layers inside a model, which may be one of transformers'."""

from collections.abc import Mapping

import torch
from torch import nn

from qmoe.layers._base import QuantModule
from qmoe.layers._experts import QuantGroupedExperts
from qmoe.layers._offloaded import OffloadedExperts, offload


def replace_modules(root: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Put `layers` in place by name. A transformers model keeps reporting the dtype that it had."""
    dtypes = {model: _first_float_dtype(model) for model in pretrained_models(root)}
    for name, layer in layers.items():
        old = root.get_submodule(name)
        if isinstance(old, OffloadedExperts) and isinstance(layer, QuantGroupedExperts):
            offload(layer, old.device, old.threshold)  # they have been quantized
        root.set_submodule(name, layer)
    if any(isinstance(module, QuantModule) for module in root.modules()):
        for model, dtype in reversed(dtypes.items()):
            _restore_dtype(model, dtype)


def pretrained_models(root: nn.Module) -> list[nn.Module]:
    """The transformers models in `root`, outermost first. transformers is not imported."""
    return [
        module
        for module in root.modules()
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
    ]


def _first_float_dtype(module: nn.Module) -> torch.dtype | None:
    """What transformers gives as `model.dtype`, and casts inputs and masks to."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)


def _restore_dtype(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Scales keep a dtype of their own, so a child such as the final norm must come before them."""
    for name, child in list(model.named_children()):
        if isinstance(child, QuantModule) or _first_float_dtype(child) != dtype:
            model._modules[name] = model._modules.pop(name)
