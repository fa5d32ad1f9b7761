"""Having transformers' `generate` replay a model's one-token steps."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from qmoe.capture import CaptureStatus, Replayer
from qmoe.hf._step import Step

# transformers' models import functions of `kernels` and `accelerate`.
_TRUSTED = "transformers", "kernels", "accelerate", "peft", "torch.nn.modules", "qmoe.hf"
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


def _why_not(model: Any, inputs: dict[str, Any]) -> str | None:
    if type(inputs.get("cache")) is not DynamicCache:
        return "its cache is not a DynamicCache"
    if type(model)._sample is not GenerationMixin._sample:  # which may compile other things too
        return "the model has a generation loop of its own"
    return None if model.device.type == "cpu" else "a CUDA graph cannot follow a DynamicCache"


def _has_own_step(model: Any, inputs: dict[str, Any], generation_config: Any) -> bool:
    if (replayer := vars(model).get(_REPLAYER)) is not None:
        disabled = generation_config.disable_compile
        if not (why := "disable_compile is set" if disabled else _why_not(model, inputs)):
            return True
        replayer.status = CaptureStatus("plain", why)
    return bool(_would_compile(model, inputs, generation_config))


def _own_step(model: Any, compile_config: Any) -> Any:
    if _REPLAYER not in vars(model):
        return _compiled_call(model, compile_config)
    return functools.partial(_step, model, compile_config)


def _step(model: Any, compile_config: Any, /, *args: Any, **inputs: Any) -> Any:
    if args or _why_not(model, inputs):
        return _compiled_call(model, compile_config)(*args, **inputs)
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
