"""Saving the decoder as a checkpoint folder."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor, nn

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe.checkpoint._checkpoint import FORMAT_VERSION
from qmoe.checkpoint._contents import Contents, contents_of, expert_names
from qmoe.checkpoint._source import CONFIG, GENERATION_CONFIG, SIDE_FILES, parse_json, read_json
from qmoe.checkpoint._staging import staged_folder, write_tensors
from qmoe.checkpoint._tensors import INDEX, SINGLE, TensorFiles, name_some
from qmoe.checkpoint._writer import Writer
from qmoe.distributed import ParallelExperts
from qmoe.formats import QuantWeight
from qmoe.layers import GroupedExperts, TopKRouter
from qmoe.lora import adapters_of
from qmoe.models import Decoder, family_of, token_list

# int8 codes change on the way out, so a shard is a copy; small ones keep the peak memory low.
_SHARD_BYTES = 256 * 10**6


def save(model: Decoder, folder: PathLike, *, progress: Progress | None = None) -> None:
    """Write `model` in the compressed-tensors layout, with its config and tokenizer files.

    Weights that this layout cannot hold exactly get a format that only qmoe reads, and a warning.

    The folder appears whole or not at all. It may be new, empty, or one that `save` wrote before,
    in which case files that are not part of the model are kept.

    Args:
        progress: called with the weights and tensors written so far, and their total.
    """
    if not isinstance(model, Decoder):
        raise TypeError(
            f"model: expected the Decoder that qmoe.load returns, got {type(model).__name__}; "
            "save a model of your own with qmoe.save_weights"
        )
    if adapters_of(model):
        raise ValueError(
            "model: has adapters, which a checkpoint cannot hold; save them with qmoe.save_lora, "
            "and the model after qmoe.remove_lora"
        )
    if any(isinstance(layer, ParallelExperts) for layer in model.modules()):
        raise ValueError("model: holds only this rank's experts; save one loaded without parallel")
    target = check_target(folder)
    if empty := [name for name, tensor in model.state_dict().items() if tensor.is_meta]:
        raise ValueError(f"{name_some(empty)}: on the meta device, so there is nothing to save")
    contents = contents_of(model)
    quantized = {name: w for name, w in contents.items() if isinstance(w, QuantWeight)}
    writer = Writer(quantized)
    files = model._side_files | _configs(model, writer if quantized else None)
    if writer.obstacle:
        warnings.warn(
            f"{writer.obstacle}, so {folder} is not written as compressed-tensors, "
            "and only qmoe will read it",
            stacklevel=2,
        )
    # Another model's template must not outlive it. But tokenizer files that a user added stay.
    replaced = SIDE_FILES if model._side_files.keys() - {CONFIG, GENERATION_CONFIG} else ()
    with staged_folder(target, lambda name: _is_weight_file(name) or name in replaced) as staging:
        _write_shards(staging, contents, writer, progress)
        for name, data in files.items():
            (staging / name).write_bytes(data)


def check_target(folder: PathLike) -> Path:
    """Refuse a place where saving would destroy something, or could not finish."""
    target = Path(folder).expanduser().resolve()
    if not target.exists():
        return target
    if not target.is_dir():
        raise NotADirectoryError(f"{folder}: is a file, not a folder")
    if os.path.ismount(target) or Path.cwd().is_relative_to(target):
        raise OSError(f"{folder}: is in use and cannot be replaced; save to a folder inside it")
    if not _is_ours(target) and any(target.iterdir()):
        raise FileExistsError(f"{folder}: is not empty, and qmoe did not write it; choose another")
    return target


def _is_ours(folder: Path) -> bool:
    if not (folder / CONFIG).is_file() or "qmoe" not in read_json(folder / CONFIG):
        return False
    # transformers passes the config's key on to what it saves, but not the weights' metadata.
    for path in folder.iterdir():
        if _is_weight_file(path.name) and path.name != INDEX:
            with contextlib.suppress(ValueError), TensorFiles([path]) as files:  # if damaged
                if files.metadata.get("writer") != "qmoe":
                    return False
    return True


def _is_weight_file(name: str) -> bool:
    return name in (SINGLE, INDEX) or bool(re.fullmatch(r"model-\d+-of-\d+\.safetensors", name))


def _configs(model: Decoder, writer: Writer | None) -> dict[str, bytes]:
    family = family_of(model.config.model_type)
    config, generation = (
        parse_json(model._side_files.get(name, b"{}"), name) for name in (CONFIG, GENERATION_CONFIG)
    )
    config = family.write_config(model.config, config)
    dtype = str(model.dtype).removeprefix("torch.")
    version = FORMAT_VERSION if writer and writer.fp8_activations else 1  # the oldest that will do
    config["qmoe"] = {"format_version": version, "activation_dtype": dtype}

    for key in ("quantization_config", "compression_config"):
        config.pop(key, None)
    if writer:
        linears = (n for n, m in model.named_modules() if isinstance(m, nn.Linear | TopKRouter))
        floats = [family.disk_names(name)[0] for name in linears]
        for name, layer in model.named_modules():
            if isinstance(layer, GroupedExperts):
                floats += expert_names(family, name, layer, family.projections)
        # A tied head has no tensors of its own.
        config["quantization_config"] = writer.config([*floats, "lm_head"])

    stops = token_list(model.stop_tokens)
    generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops
    return {CONFIG: _dump(config), GENERATION_CONFIG: _dump(generation)}


def _dump(value: Json) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _shards(contents: Contents) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, value in contents.items():
        more = (value if isinstance(value, Tensor) else value.codes).nbytes
        if names and size + more > _SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += more
    yield names


def _write_shards(
    folder: Path, contents: Contents, writer: Writer, progress: Progress | None
) -> None:
    shards = list(_shards(contents))
    weight_map: dict[str, str] = {}
    size = done = 0
    for i, names in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{i:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, Tensor] = {}
        for name in names:
            value = contents[name]
            tensors |= {name: value} if isinstance(value, Tensor) else writer.tensors(name)
        write_tensors(folder / file, tensors, writer="qmoe")
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        done += len(names)
        if progress:
            progress(done, len(contents))
    if len(shards) > 1:
        (folder / INDEX).write_bytes(
            _dump({"metadata": {"total_size": size}, "weight_map": weight_map})
        )
