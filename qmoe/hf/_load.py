"""Loading a checkpoint into transformers' own model, on qmoe's layers."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from qmoe._runtime.aliases import PathLike, Progress
from qmoe._runtime.checks import check_callback
from qmoe._runtime.devices import usable_device
from qmoe._runtime.memory import Device
from qmoe.formats import Scheme
from qmoe.hf._config import QmoeConfig, Request
from qmoe.quantization import Calibration, Overrides, as_calibration
from qmoe.text import Text

# In order of preference.
_AUTO_CLASSES = ("CausalLM", "ImageTextToText", "MultimodalLM", "Seq2SeqLM")
_HUB_OPTIONS = ("cache_dir", "token", "subfolder", "local_files_only", "trust_remote_code")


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
    progress: Progress | None = None,
    model_class: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """Load a checkpoint as a transformers model on qmoe's layers. Quantized weights stay packed.

    Every tensor in the files is used and every parameter is filled, or this raises and names one.
    Parts that transformers' model lacks, such as prediction layers, are left out.

    Args:
        revision, activations, device, progress: as for `qmoe.load`.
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
    config = QmoeConfig(scheme, skip=skip, overrides=overrides, activations=activations)
    name = _existing(name_or_folder, revision)
    data = None if calibration is None else as_calibration(calibration)
    config._request = Request(name, data, progress)
    if device is not None:
        if options.get("device_map") is not None:
            raise TypeError("device: expected either this or device_map")
        options["device_map"] = usable_device(device)
    options |= {"revision": revision} if revision else {}
    options |= {"dtype": dtype} if dtype else {}
    return (model_class or _model_class(name, options)).from_pretrained(
        name, quantization_config=config, use_safetensors=True, **options
    )


def _existing(source: PathLike, revision: str | None) -> str:
    """transformers would take a folder that is not there for a malformed name on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        if revision:
            raise ValueError(f"revision: is for a name on huggingface.co, but {source} is a folder")
        return str(path)
    if path.exists():
        raise NotADirectoryError(f"{source}: expected a model's folder, not a file")
    if not (isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)):
        raise FileNotFoundError(f"{source}: no such folder, and not a name like 'owner/model'")
    return source


def _model_class(name: str, options: dict[str, Any]) -> Any:
    if not isinstance(config := options.get("config"), transformers.PreTrainedConfig):
        own = {key: options[key] for key in ("revision", *_HUB_OPTIONS) if key in options}
        config = AutoConfig.from_pretrained(config or name, **own)
    for task in _AUTO_CLASSES:
        auto = getattr(transformers, f"AutoModelFor{task}")
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    stated = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(filter(None, stated), transformers.AutoModel)
