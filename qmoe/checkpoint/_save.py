"""Saving the decoder as a checkpoint folder."""

import functools
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe._runtime.checks import prefixed
from qmoe._runtime.modules import uncompiled
from qmoe.checkpoint._caveats import GUARD, GUARD_KEY, guard
from qmoe.checkpoint._contents import Contents, contents_of, expert_names
from qmoe.checkpoint._folder import INDEX, SINGLE
from qmoe.checkpoint._load import open_decoder
from qmoe.checkpoint._matrix import check_values, errors_in
from qmoe.checkpoint._migration import migrated
from qmoe.checkpoint._readers import find_reader
from qmoe.checkpoint._readers.native import MMAP
from qmoe.checkpoint._safetensors import write_aligned, write_tensors
from qmoe.checkpoint._source import CONFIG, GENERATION_CONFIG, parse_json
from qmoe.checkpoint._spill import Gather
from qmoe.checkpoint._staging import staged_checkpoint
from qmoe.checkpoint._targets import change_tokenizer, folder_target, own_model
from qmoe.checkpoint._tensors import is_finite, name_some
from qmoe.checkpoint._vllm import export_for_vllm, is_vllm
from qmoe.checkpoint._writer import Writer
from qmoe.distributed import ParallelExperts
from qmoe.formats import QuantWeight
from qmoe.layers import GroupedExperts, TopKRouter
from qmoe.lora import adapters_of
from qmoe.models import Decoder, family_of, token_list
from qmoe.quantization import smoothing_of

# int8 codes change on the way out, so a shard is a copy; small ones keep the peak memory low.
_SHARD_BYTES = 256 * 10**6
# What a config may name that is not saved: remote code and weight files, and prediction layers.
_ABSENT_FILES = ("auto_map", "custom_pipelines", "transformers_weights")
_ABSENT_LAYERS = (
    "num_nextn_predict_layers",
    "num_mtp_layers",
    "num_mtp_modules",
    "mtp_num_hidden_layers",
)


def save(
    model: nn.Module,
    folder: PathLike,
    *,
    target: str | None = None,
    progress: Progress | None = None,
) -> None:
    """Write `model` in the compressed-tensors layout, with its config and tokenizer files.

    Weights that this layout cannot hold exactly get a format that only qmoe reads, and a warning.
    A folder that transformers would misread raises there until `qmoe.hf` is imported, or with a
    `target` gets a warning.

    The folder must hold no model, or one that `save` wrote. Only qmoe's own files are replaced,
    and a failure or a kill leaves the old model or the new one whole. A model that `qmoe.load`
    would refuse, such as one with a NaN, is not saved.

    Args:
        model: a `Decoder`; or, once `qmoe.hf` is imported, a transformers model on qmoe's layers,
            whose tokenizer is saved apart.
        target: "vllm" writes the same weights in the forms that vLLM takes, with the embedding and
            the head in float. If it takes none, the error names the nearest scheme that it does.
            "mmap" writes them as qmoe's kernels read them, for ``qmoe.load(mmap=True)``.
        progress: called with the weights and tensors written so far, and their total.
    """
    if save_itself := getattr(uncompiled(model), "_qmoe_save", None):
        save_itself(folder, target=target, progress=progress)
        return
    model = _as_decoder(model)
    check_no_adapters(model)
    if any(isinstance(layer, ParallelExperts) for layer in model.modules()):
        raise ValueError("model: holds only this rank's experts; save one loaded without parallel")
    folder_target(folder)
    saving(model, target)(folder, progress=progress)


def saving(model: Decoder, target: str | None) -> Callable[..., None]:
    """`write_checkpoint`, with all that comes from the model. It holds only the model's tensors."""
    check_has_values(model.state_dict())
    contents = contents_of(model, mappable := target == MMAP)
    quantized = _quantized(contents)
    writer = Writer(quantized, model.config.added_biases, mappable=mappable)
    floats = _float_modules(model)
    config, generation = _configs(model, writer if quantized or mappable else None, floats)
    own = {n: d for n, d in model._side_files.items() if n not in (CONFIG, GENERATION_CONFIG)}
    configs = {CONFIG: config, GENERATION_CONFIG: generation}
    return functools.partial(
        write_checkpoint,
        contents=contents,
        writer=writer,
        configs=configs,
        side_files=own,
        opener=open_decoder,
        target=target,
        floats=floats,
    )


def check_no_adapters(model: nn.Module) -> None:
    if adapters_of(model):
        raise ValueError(
            "model: has adapters, which a checkpoint cannot hold; fold them in with "
            "qmoe.merge_lora, or use qmoe.save_lora and then qmoe.remove_lora"
        )


def check_has_values(state: Mapping[str, Tensor]) -> None:
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"{name_some(empty)}: on the meta device, so there is nothing to save")


def write_checkpoint(
    folder: PathLike,
    contents: Contents,
    writer: Writer,
    configs: dict[str, Json],
    side_files: Mapping[str, bytes],
    opener: Callable[[Path], AbstractContextManager[object]],
    progress: Progress | None = None,
    masks: Collection[str] = (),
    *,
    target: str | None = None,
    floats: Sequence[str] = (),
    gather: Gather = dict,
) -> None:
    """Replace the model in `folder`, all at once.

    Args:
        contents: are taken out as they are written, so that each can be freed.
        configs: by their files' names. config.json has been through `stamp`.
        opener: checks the headers of the new folder, and raises if that would not load.
        masks: the tensors that may hold infinities.
        target, floats: as for `save`, and the linear modules that `writer.config` was given.
        gather: for the tensors that are made here, which must wait for the rest of their shard.
    """
    path, config = folder_target(folder), configs[CONFIG]
    if is_vllm(target):
        contents, writer, config = export_for_vllm(
            contents, config, floats, writer.added_biases, gather
        )
    if writer.obstacle:
        warnings.warn(
            f"{writer.obstacle}, so {folder} is not written as compressed-tensors, "
            "and only qmoe will read it",
            stacklevel=3,
        )
    guard(config, _quantized(contents), writer.native, is_vllm(target))
    with staged_checkpoint(path) as (staging, superseded):
        own_model(path)  # to be refused before the long part
        _write_shards(staging, contents, writer, progress, masks, gather)
        # The folder is looked at again, since files may have arrived while those were written.
        superseded += own_model(path)
        tokenizer = change_tokenizer(path, side_files)
        superseded += tokenizer.removed
        config["qmoe"]["files"] = tokenizer.record
        texts = {name: _dump(value) for name, value in (configs | {CONFIG: config}).items()}
        for name, data in (tokenizer.written | texts).items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_bytes(data)
        _check_loads(staging, path, config, opener)
        if tokenizer.in_the_way:
            warnings.warn(
                f"{folder}: keeps your {name_some(tokenizer.in_the_way)}, though this model has "
                "another tokenizer; to get the model's own, remove that and save again",
                stacklevel=3,
            )


def _quantized(contents: Contents) -> dict[str, QuantWeight]:
    return {name: weight for name, weight in contents.items() if isinstance(weight, QuantWeight)}


def _as_decoder(model: nn.Module) -> Decoder:
    if not isinstance(inner := uncompiled(model), Decoder):
        raise TypeError(
            f"model: expected the Decoder that qmoe.load returns, got {type(inner).__name__}; "
            "save a model of your own with qmoe.save_weights"
        )
    return inner


def _check_loads(
    staging: Path,
    target: Path,
    config: Json,
    opener: Callable[[Path], AbstractContextManager[object]],
) -> None:
    """All that `load` checks before it reads a weight. Their values were checked on the way out."""
    with prefixed("model: is not saved, since it would not load: "), opener(staging):
        method = find_reader(staging, config)[0]
    if (found := find_reader(target, config)[0]) != method:
        raise FileExistsError(f"{target}: has the options of a {found} checkpoint; choose another")


def stamp(config: Json, writer: Writer | None, dtype: torch.dtype, smoothing: Json) -> None:
    """Mark a config as qmoe's, and take out what described the files that it came from."""
    version = writer.version if writer else 1
    name = str(dtype).removeprefix("torch.")
    config["qmoe"] = {"format_version": version, "activation_dtype": name}
    config["qmoe"] |= {"smoothing": smoothing} if smoothing else {}
    for key in ("quantization_config", "compression_config", *_ABSENT_FILES):
        config.pop(key, None)
    if config.get(GUARD_KEY) == GUARD:
        del config[GUARD_KEY]


def _float_modules(model: Decoder) -> list[str]:
    """By their names on disk, the linear modules that are not quantized."""
    family = family_of(model.config.model_type)
    linears = (n for n, m in model.named_modules() if isinstance(m, nn.Linear | TopKRouter))
    floats = [family.disk_names(name)[0] for name in linears]
    for name, layer in model.named_modules():
        if isinstance(layer, GroupedExperts):
            floats += expert_names(family, name, layer, family.projections)
    return [*floats, "lm_head"]  # a tied head has no tensors of its own


def _configs(model: Decoder, writer: Writer | None, floats: list[str]) -> tuple[Json, Json]:
    family = family_of(model.config.model_type)
    config, generation = (
        parse_json(model._side_files.get(name, b"{}"), name) for name in (CONFIG, GENERATION_CONFIG)
    )
    config = family.write_config(model.config, migrated(config))
    stamp(config, writer, model.dtype, smoothing_of(model))
    config |= {key: 0 for key in _ABSENT_LAYERS if key in config}
    if writer:
        config["quantization_config"] = writer.config(floats)

    stops = token_list(model.stop_tokens)
    generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops
    return config, generation


def _dump(value: Json) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def largest_shard(largest_weight: int) -> int:
    """About how many bytes a file may have."""
    return max(largest_weight, _SHARD_BYTES)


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


def _checked_tensors(
    name: str, value: Tensor | QuantWeight, writer: Writer, is_mask: bool
) -> dict[str, Tensor]:
    if isinstance(value, QuantWeight):
        with errors_in(name):
            check_values(value)
    tensors = {name: value.detach()} if isinstance(value, Tensor) else writer.tensors(name, value)
    for key, tensor in tensors.items():
        if not (is_mask or is_finite(tensor)):
            raise ValueError(f"{key}: holds NaN or infinity")
    return tensors


def _write_shards(
    folder: Path,
    contents: Contents,
    writer: Writer,
    progress: Progress | None,
    masks: Collection[str],
    gather: Gather,
) -> None:
    shards, total = list(_shards(contents)), len(contents)
    weight_map: dict[str, str] = {}
    size = 0
    for i, names in enumerate(shards, 1):
        file = SINGLE if len(shards) == 1 else f"model-{i:05}-of-{len(shards):05}.safetensors"
        each = (_checked_tensors(name, contents.pop(name), writer, name in masks) for name in names)
        with prefixed("model: is not saved, since "):
            tensors = gather(pair for found in each for pair in found.items())
        (write_aligned if writer.mappable else write_tensors)(folder / file, tensors, writer="qmoe")
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # before the next are made
        if progress:
            progress(total - len(contents), total)
    if len(shards) > 1:
        (folder / INDEX).write_bytes(
            _dump({"metadata": {"total_size": size}, "weight_map": weight_map})
        )
