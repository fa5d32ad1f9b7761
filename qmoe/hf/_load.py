"""Loading a checkpoint into transformers' own model, on qmoe's layers."""

import codecs
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe._runtime.checks import check_callback
from qmoe._runtime.devices import usable_device
from qmoe._runtime.memory import Device
from qmoe.checkpoint import CONFIG, GENERATION_CONFIG, listing_of, local_folder, read_json
from qmoe.formats import Scheme
from qmoe.hf._config import QmoeConfig, Request
from qmoe.hf._files import IF_THERE
from qmoe.hf._quantizer import check_experts_quantized
from qmoe.layers import budget_for, offload_experts
from qmoe.quantization import Calibration, Overrides, as_calibration
from qmoe.text import Text

# In order of preference.
_AUTO_CLASSES = ("CausalLM", "ImageTextToText", "MultimodalLM", "Seq2SeqLM")
_HUB_OPTIONS = ("revision", "cache_dir", "token", "subfolder", "local_files_only")


def from_pretrained(
    name_or_folder: PathLike,
    scheme: str | Scheme | None = None,
    *,
    revision: str | None = None,
    skip: str | Iterable[str] = (),
    overrides: Overrides | None = None,
    calibration: Calibration | Text | None = None,
    activations: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: Device = None,
    mmap: bool = False,
    experts_device: Device = None,
    progress: Progress | None = None,
    model_class: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a checkpoint as a transformers model on qmoe's layers. Quantized weights stay packed.

    Every tensor in the files is used and every parameter is filled, or this raises and names one.
    Parts that transformers' model lacks, such as prediction layers, are left out.

    Args:
        revision, activations, device, mmap, progress: as for `qmoe.load`.
        experts_device: likewise, for experts that are quantized.
        scheme, skip, overrides, calibration: quantize a float checkpoint on the way in, as
            `qmoe.quantize` would. Only a tensor is in float at a time, or with calibration all.
        dtype: of the activations and the float weights; by default the one in the config.
        model_class: such as `AutoModelForImageTextToText`. By default it is
            `AutoModelForCausalLM`, or failing that another that generates text.
        options: for transformers' `from_pretrained`, such as `attn_implementation`.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise TypeError(f"name_or_folder: expected a str or a path, got {name_or_folder!r}")
    check_callback("progress", progress)
    if calibration is not None and not (scheme or overrides):
        raise ValueError("calibration: expected together with a scheme to quantize to")
    if "quantization_config" in options:
        raise TypeError("quantization_config: is made from scheme and the options beside it")
    config = QmoeConfig(scheme, skip=skip, overrides=overrides, activations=activations, mmap=mmap)
    name = _existing(name_or_folder, revision)
    data = None if calibration is None else as_calibration(calibration)
    config._request = Request(name, data, progress, offloading=experts_device is not None)
    budget = None if experts_device is None else budget_for(experts_device)
    if device is not None or budget is not None:
        if options.get("device_map") is not None:
            given = "device" if budget is None else "experts_device"
            raise TypeError(f"{given}: expected either this or device_map")
        device = usable_device(device)
        first = device if budget is None else torch.device("cpu")
        # transformers needs accelerate for any device_map, even one that changes nothing.
        if first != torch.get_default_device():
            options["device_map"] = first
    options |= {"revision": revision} if revision else {}
    options |= {"dtype": dtype} if dtype else {}
    _check_files(name, options)
    model = (model_class or _model_class(name, options)).from_pretrained(
        name, quantization_config=config, use_safetensors=True, **options
    )
    if getattr(model, "_hf_peft_config_loaded", False):
        warnings.warn(f"{name}: holds an adapter too, which transformers has applied", stacklevel=2)
    if budget is not None:
        check_experts_quantized(model)  # some turn out to need expanding only as they are read
        offload_experts(model, device, budget=budget)
    return model


def _existing(source: PathLike, revision: str | None) -> str:
    """transformers would take a folder that is not there for a malformed name on the hub."""
    if folder := local_folder(source, revision):
        return str(folder)
    if not (isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)):
        raise FileNotFoundError(f"{source}: no such folder, and not a name like 'owner/model'")
    return source


def _check_files(name: str, options: dict[str, Any]) -> None:
    """Name the faults that transformers would not, and give `options` what it would drop."""
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    config, generation = (
        cached_file(name, file, **hub, **IF_THERE) for file in (CONFIG, GENERATION_CONFIG)
    )
    if not config and (adapter := find_adapter_config_file(name, **hub)):
        base = read_json(Path(adapter)).get("base_model_name_or_path")
        raise ValueError(
            f"{name}: is an adapter, not a model; load {base or 'its model'}, and give it this "
            "with qmoe.load_lora or PeftModel.from_pretrained"
        )
    if not options.get("config"):
        if not config and (folder := Path(name, options.get("subfolder") or "")).is_dir():
            if aside := listing_of(folder).get(CONFIG):
                raise FileNotFoundError(
                    f"{folder}: a save was cut short; to mend it, move the files of {aside.parent} "
                    "into it"
                )
            raise FileNotFoundError(f"{folder}: not a model folder, since it has no {CONFIG}")
        if config and _read_despite_bom(config):
            raise ValueError(f"{config}: transformers reads only UTF-8 without a BOM; save it so")
    # transformers takes a file that it cannot parse for one that is not there.
    if generation and (values := _read_despite_bom(generation)):
        options.setdefault("generation_config", GenerationConfig.from_dict(values))


def _read_despite_bom(file: str) -> Json | None:
    """None if it has none. It raises if that is no JSON."""
    values = read_json(path := Path(file))
    return values if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16)) else None


def _model_class(name: str, options: dict[str, Any]) -> Any:
    if not isinstance(config := options.get("config"), transformers.PreTrainedConfig):
        own = {key: options[key] for key in (*_HUB_OPTIONS, "trust_remote_code") if key in options}
        config = AutoConfig.from_pretrained(config or name, **own)
    for task in _AUTO_CLASSES:
        auto = getattr(transformers, f"AutoModelFor{task}")
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    stated = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, stated), transformers.AutoModel)
