"""Keeping a model's mark of smoothing in the configs of its adapters, and comparing the two.

The functions that take `original` wrap PEFT's methods of the same names.
"""

import contextlib
from typing import Any

from peft import PeftConfig
from torch import nn

from qmoe.checkpoint import SMOOTHING_KEY, warn_of_smoothing
from qmoe.hf._peft.stand_ins import packed_layers
from qmoe.quantization import smoothing_of


def check_smoothing(model: nn.Module, config: Any, adapter_name: str) -> None:
    """Warn if `config` is that of a saved adapter, which does not fit the model's smoothing."""
    if hasattr(config, "_peft_version_missing"):  # PEFT gives it to those that it read from a file
        warn_of_smoothing(f"adapter {adapter_name!r}", _stated(config), _needed(model, config))


def load_adapter(
    original: Any, model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PEFT does not read the folder's config if the model has an adapter of that name already."""
    if adapter_name in model.peft_config and packed_layers(model):
        with contextlib.suppress(ValueError):  # there is none, and PEFT needs none
            stored = PeftConfig.from_pretrained(model_id, **model._split_kwargs(kwargs)[0])
            needed = _needed(model, model.peft_config[adapter_name])
            warn_of_smoothing(f"adapter {adapter_name!r}", _stated(stored), needed)
    return original(model, model_id, adapter_name, *args, **kwargs)


def _get_adapter_state_dict(
    original: Any, cls: Any, model: nn.Module, config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Every save calls this before it writes the config, which several models may share."""
    if (mark := _needed(model, config)) != _stated(config):
        config._smoothing = mark
    return original(cls, model, config, *args, **kwargs)


def to_dict(original: Any, config: Any) -> Any:
    return original(config) | ({SMOOTHING_KEY: _stated(config)} if _stated(config) else {})


def from_peft_type(original: Any, cls: Any, **options: Any) -> Any:
    mark = options.pop(SMOOTHING_KEY, None)
    config = original(cls, **options)
    if mark:
        config._smoothing = mark
    return config


def _stated(config: Any) -> Any:
    return getattr(config, "_smoothing", {})


def _needed(model: nn.Module, config: Any) -> Any:
    return smoothing_of(model, experts=bool(getattr(config, "target_parameters", None)))
