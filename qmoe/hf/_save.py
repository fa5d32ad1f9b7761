"""Saving a transformers model that is on qmoe's layers, as `qmoe.save` does the decoder."""

import contextlib
import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.dynamic_module_utils import custom_object_save

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    MMAP,
    Checkpoint,
    Writer,
    check_has_values,
    check_no_adapters,
    name_some,
    stamp,
    write_checkpoint,
)
from qmoe.formats import QuantWeight
from qmoe.hf._biases import add_stored_biases
from qmoe.hf._contents import contents_of
from qmoe.hf._dtype import activation_dtype
from qmoe.hf._kept_config import note_as_packed
from qmoe.hf._packed import plan_job
from qmoe.hf._sources import Renamer, buffer_endings, packed_sources
from qmoe.quantization import smoothing_of


def save_model(
    model: Any,
    folder: PathLike,
    state: Mapping[str, Tensor] | None = None,
    side_files: Mapping[str, bytes] | None = None,
    progress: Progress | None = None,
    target: str | None = None,
) -> None:
    """What `save_pretrained` does for such a model.

    Args:
        state: values to write in place of the model's own.
        side_files: a tokenizer's and a processor's, by name.
        target: as for `qmoe.save`.
    """
    check_no_adapters(model)
    if any(hasattr(layer, "base_layer") for layer in model.modules()):
        raise ValueError(
            "model: has PEFT's adapters, which a checkpoint cannot hold; save them with the "
            "PeftModel's save_pretrained, and the model after its unload"
        )
    state = model.state_dict() if state is None else state
    check_has_values(state)
    config = _float_config(model)
    with torch.device("meta"):
        blank = type(model)(copy.deepcopy(config))
    weights, float_layers, added_biases = contents_of(model, blank, state, target == MMAP)
    quantized = {name: w for name, w in weights.items() if isinstance(w, QuantWeight)}
    writer = Writer(quantized, added_biases, mappable=target == MMAP)

    code = _remote_code(model, config)
    described = json.loads(config.to_json_string())
    described["model_type"] = config.model_type  # a family may borrow another's classes
    classes = {"auto_map": described["auto_map"]} if code and "auto_map" in described else {}
    stamp(described, writer, config.dtype, smoothing_of(model))
    described |= classes | {"quantization_config": writer.config(float_layers)}
    if isinstance(text := described.get("text_config"), dict):
        text["qmoe"] = dict(described["qmoe"])  # AutoModelForCausalLM may pass on this part alone
    configs: dict[str, Json] = {CONFIG: described}
    if model.can_generate():
        generation = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        configs[GENERATION_CONFIG] = json.loads(generation)

    @contextlib.contextmanager
    def opened(staging: Path) -> Iterator[None]:
        with Checkpoint(staging, whole=True) as files:
            rename = Renamer(blank, get_model_conversion_mapping(blank))
            add_stored_biases(blank, files, rename)
            for name, sources in packed_sources(blank, files, rename).items():
                plan_job(blank, files, name, sources)
            if lost := [name for name in files.unused if rename(name)[0] not in rename.state]:
                raise ValueError(f"{name_some(lost)}: in the checkpoint but not in the model")
            yield

    endings = buffer_endings(model)
    masks = {name for name in weights if name.endswith(endings)}
    others = code | dict(side_files or {})
    write_checkpoint(
        folder,
        weights,
        writer,
        configs,
        others,
        opened,
        progress,
        masks,
        target=target,
        floats=float_layers,
    )
    note_as_packed(model.config)  # a copy of a model was not adopted


def _float_config(model: Any) -> Any:
    """A copy of the config, without what it says of the checkpoint that was loaded."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], activation_dtype(model)
    for each in config, *filter(None, (getattr(config, key, None) for key in config.sub_configs)):
        each.dtype = config.dtype
        for key in "quantization_config", "_is_quantized", "expert_dtype":
            vars(each).pop(key, None)
    return config


def _remote_code(model: Any, config: Any) -> dict[str, bytes]:
    """The source files of a model that is not in transformers. `config` is told of them."""
    if not model.is_remote_code():
        return {}
    with tempfile.TemporaryDirectory() as folder:
        for owner in model, config:
            custom_object_save(owner, folder, config=config)
        return {path.name: path.read_bytes() for path in Path(folder).glob("*.py")}
