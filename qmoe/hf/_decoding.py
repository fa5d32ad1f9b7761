"""Having transformers' `generate` replay a model's one-token steps."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from qmoe.capture import CaptureStatus, Replayer
from qmoe.hf._step import Step

_TRUSTED = "transformers", "kernels", "peft"  # `kernels` wraps some of transformers' functions
_REPLAYER = "_qmoe_replayer"
_UNREAD = {_REPLAYER, "hf_quantizer", "generation_config"}  # by a step

_would_compile = GenerationMixin._valid_auto_compile_criteria
_compiled_call = PreTrainedModel.get_compiled_call


def capture_decoding(model: nn.Module) -> None:
    vars(model)[_REPLAYER] = Replayer(only_ours=True, trusted=_TRUSTED)


def capture_status(model: nn.Module) -> CaptureStatus:
    """How the last one-token step of ``model.generate`` ran: replayed or not, and why."""
    if (replayer := getattr(model, _REPLAYER, None)) is None:
        return CaptureStatus("plain", "it is not a transformers model on qmoe's layers")
    return replayer.status


def _has_own_step(model: Any, inputs: dict[str, Any], generation_config: Any) -> bool:
    if _would_compile(model, inputs, generation_config):
        return True
    if (replayer := vars(model).get(_REPLAYER)) is None:
        return False
    if generation_config.disable_compile:
        why = "disable_compile is set"
    elif type(inputs.get("cache")) is not DynamicCache:
        why = "its cache is not a DynamicCache"
    elif model.device.type != "cpu":
        why = "a CUDA graph cannot follow a DynamicCache"
    else:
        return True
    replayer.status = CaptureStatus("plain", why)
    return False


def _own_step(model: Any, compile_config: Any) -> Any:
    if _REPLAYER not in vars(model):
        return _compiled_call(model, compile_config)
    return functools.partial(_step, model, compile_config)


def _step(model: Any, compile_config: Any, /, **inputs: Any) -> Any:
    if type(inputs.get("cache")) is not DynamicCache:
        return _compiled_call(model, compile_config)(**inputs)
    step, own = Step(model, inputs), vars(model)
    # Not the model itself, which its replayer would then keep alive.
    parts = [type(model), *(value for name, value in own.items() if name not in _UNREAD)]
    result = own[_REPLAYER].call(step.run, parts, (), step.arguments(), step=step)
    if isinstance(result, Tensor):
        return CausalLMOutputWithPast(logits=result, cache=inputs["cache"])
    return result


def register() -> None:
    """Take the place where `generate` puts `torch.compile`, for the caches that it leaves alone."""
    GenerationMixin._valid_auto_compile_criteria = _has_own_step
    PreTrainedModel.get_compiled_call = _own_step
