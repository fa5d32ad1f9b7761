"""Refusing a PEFT config that packed layers cannot follow, and warning of targets that miss."""

import copy
import dataclasses
import re
import warnings
from typing import Any

from peft import PeftType
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import nn

from qmoe.hf._peft.layers import ParamWrapper
from qmoe.hf._peft.stand_ins import EmbeddingStandIn, ExpertsStandIn, StandIn
from qmoe.layers import LoRA
from qmoe.models import Decoder

# The values of `init_lora_weights` that neither read nor change the base's weights.
_INITIALIZATIONS = (True, False, "gaussian", "orthogonal", "nora", "eva")
# What checkpoints call the experts' matrices, or what is usually meant to include them.
_MEANS_EXPERTS = re.compile(
    r"all-linear|\bexperts\b|(\b|gate_)(gate|up|down)(_proj|\)_proj|\|)|\bw[123]\b|put_linear"
)


def check_config(tuner: Any, model: nn.Module, config: Any, state_dict: Any) -> None:
    """Raise before PEFT changes anything in `model`, which holds stand-ins."""
    if any(isinstance(module, LoRA) for module in model.modules()):
        raise ValueError("model: has qmoe's own adapters; call qmoe.remove_lora before using PEFT")
    if isinstance(model, Decoder):  # its names and its row order are not the float model's
        raise ValueError(
            "model: PEFT's adapters on a Decoder would fit no other model; open it with "
            "qmoe.hf.from_pretrained, or use qmoe.add_lora"
        )
    config = copy.deepcopy(config)
    convert_peft_config_for_transformers(config, model, None)
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    config = _maybe_include_all_linear_layers(config, model)
    for path, layer in model.named_modules():
        if isinstance(layer, StandIn):
            name = path.replace(".base_layer", "").removesuffix(".original_module")
            as_module = tuner._check_target_module_exists(config, name) or any(
                key.startswith(f"{name}.") for key in state_dict or ()
            )
            if reason := _objection(config, name, layer, bool(as_module)):
                raise ValueError(f"{name}: is packed by qmoe, so {reason}")


def _objection(config: Any, name: str, layer: StandIn, as_module: bool) -> str | None:
    """Why `config` cannot be applied to this layer, if it cannot."""
    matrices = [f"{name}.{matrix}" for matrix, p in layer.named_parameters() if p.ndim > 1]
    targets = getattr(config, "target_parameters", None) or ()
    as_parameter = any(_names(target, matrix) for target in targets for matrix in matrices)
    if isinstance(layer, ExpertsStandIn):
        if as_module:
            return f"it takes target_parameters={_spelled(name, layer)}, not target_modules"
        saved = getattr(config, "modules_to_save", None) or ()
        if any(f"{module}." in f"{name}." for module in saved):
            return "it cannot be trained whole, as modules_to_save asks"
    elif as_parameter:
        return "it takes target_modules, not target_parameters"
    if isinstance(layer, EmbeddingStandIn) and getattr(config, "trainable_token_indices", None):
        return "it takes no trainable_token_indices; name it in modules_to_save instead"
    if getattr(config, "layer_replication", None):
        return "it takes no layer_replication"
    if (as_module or as_parameter) and (option := _unsupported(config)):
        return f"it takes only plain LoRA, not {option}"
    return None


def _unsupported(config: Any) -> str | None:
    if config.peft_type != PeftType.LORA:
        return type(config).__name__
    if config.init_lora_weights not in _INITIALIZATIONS:
        return f"init_lora_weights={config.init_lora_weights!r}"
    variants = (f.name for f in dataclasses.fields(config) if f.metadata.get("is_lora_variant"))
    return next((name for name in variants if getattr(config, name)), None)


def _names(target: str, name: str) -> bool:
    """Whether PEFT takes the entry `target` to mean `name`."""
    return f".{name}".endswith(f".{target}")


def _spelled(name: str, experts: nn.Module) -> list[str]:
    """The `target_parameters` for experts like these."""
    return [f"{name.rpartition('.')[2]}.{matrix}" for matrix, _ in experts.named_parameters()]


def warn_of_misses(tuner: Any, model: nn.Module, adapter_name: str, given: Any) -> None:
    """PEFT is silent as long as any target matches, so the experts could be left out unnoticed.

    Args:
        given: the config as it was before PEFT resolved it.
    """
    experts = {n: m for n, m in model.named_modules() if isinstance(m, ExpertsStandIn)}
    if not experts:
        return
    name, layer = next(iter(experts.items()))
    advice = (
        f"The experts take target_parameters={_spelled(name.replace('.base_layer', ''), layer)}"
    )
    targets, found = given.target_parameters or (), tuner.targeted_parameter_names
    if missed := sorted(t for t in targets if not any(_names(t, name) for name in found)):
        warnings.warn(f"target_parameters: {missed} match nothing. {advice}", stacklevel=2)
    elif not any(isinstance(m, ParamWrapper) and adapter_name in m.r for m in model.modules()):
        modules = given.target_modules or ()
        modules = [modules] if isinstance(modules, str) else sorted(modules)
        if meant := [target for target in modules if _MEANS_EXPERTS.search(target.lower())]:
            warnings.warn(
                f"target_modules: {meant} leave the routed experts without adapters. {advice}",
                stacklevel=2,
            )
