"""The places where qmoe enters PEFT. What has not come from qmoe is left to PEFT alone.

PEFT's one extension point, `LoraConfig._register_custom_module`, belongs to a config, and those
that are read from a folder never pass through the user's hands. Its lists of dispatchers and of
quantization backends are fixed. So the methods below are wrapped.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from peft import LoraModel, PeftModel, PeftType
from peft.config import PeftConfigMixin
from peft.tuners.tuners_utils import BaseTuner
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from qmoe.hf._peft import smoothing
from qmoe.hf._peft.checks import check_config, warn_of_misses
from qmoe.hf._peft.files import (
    check_fit,
    check_not_packed,
    without_base_weights,
    without_experts_biases,
)
from qmoe.hf._peft.layers import LAYERS, OnPacked, refuse_to_merge
from qmoe.hf._peft.stand_ins import PackedExperts, packed_layers, standing_in
from qmoe.hf._trl import serve_trl
from qmoe.layers import pretrained_models


def _inject_adapter(
    original: Any, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    inject = functools.partial(original, tuner, model, adapter_name, *args, **kwargs)
    if packed_layers(model):
        _inject_among_packed(inject, tuner, model, adapter_name, kwargs.get("state_dict"))
    else:
        inject()
    smoothing.check_smoothing(model, tuner.peft_config[adapter_name], adapter_name)


def _inject_among_packed(
    inject: Callable[[], None], tuner: Any, model: nn.Module, adapter_name: str, state_dict: Any
) -> None:
    config = tuner.peft_config[adapter_name]
    given, is_lora = copy.copy(config), config.peft_type == PeftType.LORA
    with standing_in(model):
        check_config(tuner, model, config, state_dict)
        if is_lora:
            config._register_custom_module(LAYERS)
        inject()
        if is_lora:
            warn_of_misses(tuner, model, adapter_name, given)
    for each in pretrained_models(model):  # an unpickled one was not adopted in this process
        serve_trl(type(each))
    for layer in packed_layers(model).values():
        if isinstance(layer, PackedExperts):  # PEFT has not seen their biases or their norm
            layer.requires_grad_(False)


def _check_merge_allowed(original: Any, tuner: Any) -> None:
    """Before any float layer is merged, so that the model stays whole."""
    if any(isinstance(layer, OnPacked) for layer in tuner.model.modules()):
        refuse_to_merge()
    original(tuner)


def _get_learnable_bias_state_dict(original: Any, cls: Any, model: nn.Module, *args: Any) -> Any:
    return without_experts_biases(model, original(cls, model, *args))


def _remove_adapter_name_from_key(original: Any, cls: Any, key: str, adapter_name: str) -> str:
    """Every key that is saved passes through here."""
    check_not_packed(key)
    return original(cls, key, adapter_name)


def _remap_adapter_state_dict_for_load(
    original: Any, cls: Any, model: nn.Module, config: Any, adapter_name: str, state_dict: Any
) -> Any:
    tensors = original(cls, model, config, adapter_name, state_dict)
    if not packed_layers(model):
        return tensors
    check_fit(model, adapter_name, tensors)
    return without_base_weights(model, tensors)


def _load_pretrained_model(
    original: Any, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers' `load_adapter` reads the tensors without PEFT, and itself reports strays."""
    if model._hf_peft_config_loaded and packed_layers(model):
        if state_dict is None:
            state_dict = {k: v for f in checkpoint_files for k, v in load_state_dict(f).items()}
        state_dict = without_base_weights(model, state_dict)
    return original(model, state_dict, checkpoint_files, *args, **kwargs)


def _wrap(owner: type, wrapper: Callable[..., Any], name: str | None = None) -> None:
    """Make the method of that name, by default the wrapper's, call ``wrapper(original, ...)``."""
    name = name or wrapper.__name__
    member = inspect.getattr_static(owner, name)
    original = getattr(member, "__func__", member)  # within a classmethod or a staticmethod

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method if member is original else type(member)(method))


def register() -> None:
    _wrap(BaseTuner, _inject_adapter, "inject_adapter")
    _wrap(BaseTuner, _check_merge_allowed)
    _wrap(BaseTuner, _get_learnable_bias_state_dict)
    _wrap(BaseTuner, _remove_adapter_name_from_key)
    _wrap(LoraModel, _remap_adapter_state_dict_for_load)
    _wrap(PreTrainedModel, _load_pretrained_model)
    _wrap(BaseTuner, smoothing._get_adapter_state_dict)
    _wrap(PeftConfigMixin, smoothing.to_dict)
    _wrap(PeftConfigMixin, smoothing.from_peft_type)
    _wrap(PeftModel, smoothing.load_adapter)
