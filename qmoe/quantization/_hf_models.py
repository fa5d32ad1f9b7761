"""What happens to a transformers model once it has quantized layers."""

import contextlib
import importlib
import inspect
import traceback
from typing import Any, NoReturn

from torch import nn

from qmoe.layers import QuantModule


def is_from_transformers(root: nn.Module) -> bool:
    """Whether `root` holds a transformers model, or a part of one."""
    classes = {type(module) for module in root.modules()}
    return any(base.__module__.startswith("transformers") for c in classes for base in c.__mro__)


def hand_over(root: nn.Module) -> None:
    """Have `qmoe.hf` adopt `root`, if that has quantized layers."""
    if not any(isinstance(module, QuantModule) for module in root.modules()):
        return
    if _refuse_within_save not in root._state_dict_pre_hooks.values():
        root.register_state_dict_pre_hook(_refuse_within_save)
    with contextlib.suppress(ImportError):  # the layers also work in a transformers too old for it
        importlib.import_module("qmoe.hf._adopt").adopt(root)


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "save_pretrained: this model has layers that qmoe quantized, and transformers would read "
        "their codes back as float weights. Import qmoe.hf first, or use qmoe.save_weights"
    )


def _refuse_within_save(*args: Any) -> None:
    """For a process without `qmoe.hf`, such as one that has unpickled the model."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("transformers.modeling_utils", "save_pretrained") and not getattr(
            frame.f_locals["self"], "_hf_peft_config_loaded", False
        ):  # with PEFT's adapters it saves only those
            refuse_to_save()
