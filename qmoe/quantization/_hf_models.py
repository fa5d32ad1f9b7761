"""Keeping the methods of a transformers model truthful once it holds quantized layers."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from qmoe.layers import QuantModule


@contextlib.contextmanager
def hf_models_adjusted(root: nn.Module) -> Iterator[None]:
    """Around a swap of layers. It acts only on a transformers model, or on a part of one."""
    modules = list(root.modules())
    foreign = any(c.__module__.startswith("transformers") for m in modules for c in type(m).__mro__)
    dtypes = {
        module: _first_float_dtype(module)
        for module in modules
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)
    }
    yield
    if not foreign or not any(isinstance(module, QuantModule) for module in root.modules()):
        return
    for model, dtype in reversed(dtypes.items()):
        vars(model)["save_pretrained"] = refuse_to_save
        _restore_dtype(model, dtype)
    if _refuse_within_save not in root._state_dict_pre_hooks.values():
        root.register_state_dict_pre_hook(_refuse_within_save)


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "save_pretrained: this model has layers that qmoe quantized, and transformers would read "
        "their codes back as float weights. Use qmoe.save_weights and qmoe.load_weights"
    )


def _refuse_within_save(*args: Any) -> None:
    """For a model of which only a part was converted, so that the model itself is out of reach."""
    for frame, _ in traceback.walk_stack(None):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("transformers.modeling_utils", "save_pretrained"):
            refuse_to_save()


def _first_float_dtype(module: nn.Module) -> torch.dtype | None:
    """What transformers gives as `model.dtype`, and casts inputs and masks to."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)


def _restore_dtype(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Scales keep a dtype of their own, so a child such as the final norm must come before them."""
    for name, child in list(model.named_children()):
        exact = isinstance(child, QuantModule)
        if exact or _first_float_dtype(child) != dtype:
            model._modules[name] = model._modules.pop(name)
