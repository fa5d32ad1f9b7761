"""Keeping a transformers model from saving codes that it would read back as floats."""

import traceback
from typing import Any, NoReturn

from torch import nn

from qmoe.layers import QuantModule, pretrained_models


def is_from_transformers(root: nn.Module) -> bool:
    """Whether `root` holds a transformers model, or a part of one."""
    classes = {type(module) for module in root.modules()}
    return any(base.__module__.startswith("transformers") for c in classes for base in c.__mro__)


def forbid_save_pretrained(root: nn.Module) -> None:
    """Make `save_pretrained` raise, if `root` has quantized layers."""
    if not any(isinstance(module, QuantModule) for module in root.modules()):
        return
    for model in pretrained_models(root):
        vars(model)["save_pretrained"] = refuse_to_save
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
