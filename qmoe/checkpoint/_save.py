"""Saving the decoder as a checkpoint folder."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe.checkpoint import _compressed as compressed
from qmoe.checkpoint._load import FORMAT_VERSION, expert_parts
from qmoe.checkpoint._source import (
    CONFIG,
    GENERATION_CONFIG,
    SIDE_FILES,
    PathLike,
    parse_json,
    read_json,
)
from qmoe.checkpoint._staging import staged_folder, write_tensors
from qmoe.checkpoint._tensors import INDEX, SINGLE, TensorFiles, name_some
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight
from qmoe.layers import (
    GroupedExperts,
    Linear,
    LinearWeightQuant,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantGroupedLinear,
    TopKRouter,
)
from qmoe.layers._base import QuantModule
from qmoe.models import Decoder
from qmoe.models._families import family_of
from qmoe.models._family import Json
from qmoe.models._generation import Progress, token_list
from qmoe.quantization._adapt import adapters_of

# int8 codes change on the way out, so a shard is a copy; small ones keep the peak memory low.
_SHARD_BYTES = 256 * 10**6
_FLOAT_FORMS: dict[type, type] = {
    nn.Linear: Linear,
    LinearWeightQuant: Linear,
    QuantEmbedding: nn.Embedding,
    QuantGroupedExperts: GroupedExperts,
}


def save(model: Decoder, folder: PathLike, *, progress: Progress | None = None) -> None:
    """Write `model` in the compressed-tensors layout, with its config and tokenizer files.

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
    target = check_target(folder)
    contents = _contents(model)
    files = model._side_files | _configs(model, contents)
    # Another model's template must not outlive it. But tokenizer files that a user added stay.
    replaced = SIDE_FILES if model._side_files.keys() - {CONFIG, GENERATION_CONFIG} else ()
    with staged_folder(target, lambda name: _is_weight_file(name) or name in replaced) as staging:
        _write_shards(staging, contents, progress)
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


def _contents(model: Decoder) -> dict[str, Tensor | QuantWeight]:
    """Float tensors by their names on disk, and quantized matrices by those of their modules."""
    family = family_of(model.config.model_type)
    with torch.device("meta"):
        blank = Decoder(model.config)
    shapes = {name: tuple(tensor.shape) for name, tensor in blank.state_dict().items()}
    floats: dict[str, Tensor] = dict(model.state_dict())
    if empty := [name for name, tensor in floats.items() if tensor.is_meta]:
        raise ValueError(f"{name_some(empty)}: on the meta device, so there is nothing to save")

    weights: dict[str, QuantWeight] = {}
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantModule) and layer.scheme is not None:
            weights[name if name in shapes else f"{name}.weight"] = layer.quant_weight
            for part in QuantModule._exact:
                floats.pop(f"{name}.{part}", None)
    everything = weights | floats
    found = {name: tuple(value.shape) for name, value in everything.items()} | _settings(model)
    expected = shapes | _settings(blank)
    if changed := {name for name, _ in found.items() ^ expected.items()}:
        raise ValueError(
            f"{name_some(changed)}: not as model.config describes, so the "
            "folder would load as another model; save a changed model with qmoe.save_weights"
        )

    contents: dict[str, Tensor | QuantWeight] = {}
    for name, value in everything.items():
        module = name.rpartition(".")[0]
        on_disk, layer = family.disk_names(module)[0], model.get_submodule(module)
        if isinstance(value, Tensor):
            contents[family.disk_names(name)[0]] = value
        elif not isinstance(layer, QuantGroupedExperts):
            contents[on_disk] = value
        elif value.scheme != layer.scheme:
            raise ValueError(
                f"{name}: expected {layer.scheme} like gate_up_proj, got {value.scheme}"
            )
        elif name.endswith("down_proj"):
            contents |= expert_parts(on_disk, layer.gate_up_proj.quant_weight, value)
    return contents


def _settings(model: Decoder) -> dict[str, object]:
    """The types and attributes that change results, which the files hold only as the config."""
    names = ("top_k", "renormalize", "eps", "rope_theta", "scale", "residual_scale")
    found: dict[str, object] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        found |= {f"{path}.{name}": vars(layer)[name] for name in names if name in vars(layer)}
        if path and type(layer) is not QuantGroupedLinear:
            found[path] = _FLOAT_FORMS.get(type(layer), type(layer))
    return found


def _configs(model: Decoder, contents: dict[str, Tensor | QuantWeight]) -> dict[str, bytes]:
    family = family_of(model.config.model_type)
    config, generation = (
        parse_json(model._side_files.get(name, b"{}"), name) for name in (CONFIG, GENERATION_CONFIG)
    )
    config = family.write_config(model.config, config)
    dtype = str(model.dtype).removeprefix("torch.")
    config["qmoe"] = {"format_version": FORMAT_VERSION, "activation_dtype": dtype}

    schemes: dict[str, Scheme | None] = {
        name: value.scheme for name, value in contents.items() if isinstance(value, QuantWeight)
    }
    config.pop("quantization_config", None)
    if schemes:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | TopKRouter):
                schemes[family.disk_names(name)[0]] = None
        schemes.setdefault("lm_head", None)  # a tied head has no tensors of its own
        config["quantization_config"] = compressed.write_config(schemes)

    stops = token_list(model.stop_tokens)
    generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops
    return {CONFIG: _dump(config), GENERATION_CONFIG: _dump(generation)}


def _dump(value: Json) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _shards(contents: dict[str, Tensor | QuantWeight]) -> Iterator[list[str]]:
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
    folder: Path, contents: dict[str, Tensor | QuantWeight], progress: Progress | None
) -> None:
    shards = list(_shards(contents))
    weight_map: dict[str, str] = {}
    size = done = 0
    for i, names in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{i:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, Tensor] = {}
        for name in names:
            value = contents[name]
            tensors |= (
                {name: value} if isinstance(value, Tensor) else compressed.encode(name, value)
            )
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
