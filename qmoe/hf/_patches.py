"""The places where transformers has no extension point, and is wrapped instead.

Its quantizers cannot take a checkpoint that names another method, nor read or write the files
themselves. Each wrapper passes on, untouched, all that does not concern qmoe.
"""

import copy
import functools
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, modeling_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from qmoe.checkpoint import GUARD, MISREADING, listing_of, weight_files
from qmoe.hf._config import METHOD, QmoeConfig
from qmoe.hf._dtype import first_dtype
from qmoe.hf._kept_config import kept_config
from qmoe.hf._quantizer import QmoeQuantizer
from qmoe.hf._save import save_model
from qmoe.layers import QuantModule

_get_hf_quantizer = modeling_utils.get_hf_quantizer
_save_pretrained = PreTrainedModel.save_pretrained
_load_pretrained_model = PreTrainedModel._load_pretrained_model
_to_json_file = PreTrainedConfig.to_json_file
_dtype = PreTrainedModel.dtype.fget


@functools.wraps(_get_hf_quantizer)
def get_hf_quantizer(config: Any, quantization_config: Any, *args: Any, **kwargs: Any) -> Any:
    given, configs = quantization_config, (config, config.get_text_config(decoder=True))
    stated = next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), None)
    if isinstance(given, dict) and given.get("quant_method") == METHOD:
        given = QmoeConfig.from_dict(given)
    elif given is None and isinstance(stated, QmoeConfig):  # another model's config
        given = stated
    elif _was_packed_by_qmoe(config, stated) and (given is None or _repeats(given, stated)):
        given = QmoeConfig()
    if config._experts_implementation == GUARD:
        config._experts_implementation = None
    if not isinstance(given, QmoeConfig):
        if _was_packed_by_qmoe(config, stated) and (fault := _misreading(config)):
            warnings.warn(
                f"{config.name_or_path}: transformers may {fault} when it expands this folder; "
                "pass no quantization_config, and it stays packed",
                stacklevel=1,
            )
        return _get_hf_quantizer(config, given, *args, **kwargs)
    for each in configs:  # qmoe reads it from the file
        vars(each).pop("quantization_config", None)
    _name_the_weights(config, given._request.source if given._request else config.name_or_path)
    quantizer, *rest = _get_hf_quantizer(config, copy.copy(given), *args, **kwargs)
    quantizer.expects_packed = isinstance(stated, dict)
    return quantizer, *rest


def _was_packed_by_qmoe(config: Any, stated: Any) -> bool:
    if not isinstance(stated, dict):
        return False
    # transformers passes the key on, even to what another library has quantized since.
    ours = hasattr(config, "qmoe") and stated.get("quant_method") in ("compressed-tensors", "fp8")
    return ours or stated.get("quant_method") == METHOD


def _misreading(config: Any) -> str | None:
    return getattr(config, "qmoe", {}).get(MISREADING)


def _repeats(given: Any, stated: Any) -> bool:
    """Whether the caller only hands back the checkpoint's own config, as lm-eval does."""
    method = getattr(given, "quant_method", None)
    if method == METHOD or method != stated["quant_method"]:
        return False
    return given.to_dict() == type(given).from_dict(copy.deepcopy(stated)).to_dict()


def _name_the_weights(config: Any, source: str) -> None:
    """msModelSlim's files have names that transformers does not look for."""
    folder = Path(source)
    if source and any(folder.glob("quant_model_weight*")):
        found = weight_files(listing_of(folder), {}, folder)
        config.transformers_weights = found.index_name or found.shards[0]


@functools.wraps(_load_pretrained_model)
def load_pretrained_model(
    model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    arguments = model, state_dict, checkpoint_files, load_config, *args
    own = functools.partial(_load_pretrained_model, *arguments, **kwargs)
    quantizer = load_config.hf_quantizer
    if isinstance(quantizer, QmoeQuantizer) and quantizer.is_loading:  # or it is for adapters
        return quantizer.load(model, checkpoint_files, load_config, own)
    return own()


@functools.wraps(_save_pretrained)
def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    packed = any(isinstance(layer, QuantModule) for layer in model.modules())
    if not packed or getattr(model, "_hf_peft_config_loaded", False):  # then only adapters go
        return _save_pretrained(model, *args, **kwargs)
    given = inspect.signature(_save_pretrained).bind(model, *args, **kwargs).arguments
    for name in filter(given.get, ("variant", "distributed_checkpoint", "push_to_hub")):
        advice = "; call model.push_to_hub" if name == "push_to_hub" else ""
        raise ValueError(f"{name}: is not supported for a model on qmoe's layers{advice}")
    if model.should_save_on_this_rank(given.get("is_main_process", True)):
        save_model(model, given["save_directory"], given.get("state_dict"))
    return None


@functools.wraps(_to_json_file)
def to_json_file(config: Any, json_file_path: Any, *args: Any, **kwargs: Any) -> Any:
    if (text := kept_config(config, Path(json_file_path))) is None:
        return _to_json_file(config, json_file_path, *args, **kwargs)
    Path(json_file_path).write_text(text, encoding="utf-8")
    return None


@functools.wraps(_dtype)
def dtype(model: Any) -> torch.dtype:
    return first_dtype(model) or _dtype(model)


def apply() -> None:
    ALL_EXPERTS_FUNCTIONS.register(GUARD, ALL_EXPERTS_FUNCTIONS["auto"])  # for `from_config`
    PreTrainedConfig.to_json_file = to_json_file
    PreTrainedModel.dtype = property(dtype)
    PreTrainedModel._qmoe_save = save_model  # for `qmoe.save`, which cannot import this package
    PreTrainedModel.save_pretrained = save_pretrained
    modeling_utils.get_hf_quantizer = get_hf_quantizer
    PreTrainedModel._load_pretrained_model = staticmethod(load_pretrained_model)
