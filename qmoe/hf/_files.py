"""The files of the checkpoint that transformers is loading.

Here `options` are its `LoadStateDictConfig`, and `paths` the files of weights that it has chosen.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from qmoe._runtime.aliases import Progress
from qmoe.checkpoint import CONFIG, QUANTIZATION_FILES, Checkpoint, find_reader, read_config

IF_THERE = {
    "_raise_exceptions_for_missing_entries": False,
    "_raise_exceptions_for_connection_errors": False,
}


def fetch(names: Iterable[str], options: Any) -> list[str | None]:
    """The paths of small files, downloaded if need be. None is for one that is not there."""
    source = options.pretrained_model_name_or_path
    return [cached_file(source, name, **options.download_kwargs, **IF_THERE) for name in names]


def folder_of(paths: list[str], options: Any) -> Path:
    """Where the checkpoint is, with the options that some formats keep in a file of their own."""
    config, *_ = fetch([CONFIG, *(name.replace("*", "") for name in QUANTIZATION_FILES)], options)
    return Path(config or paths[0]).parent


def device_of(options: Any) -> Any:
    """The one device that the model goes to."""
    return next(iter((options.device_map or {"": "cpu"}).values()))


def is_packed(folder: Path) -> bool:
    """It raises for a method that qmoe cannot read."""
    config = read_config(folder) if (folder / CONFIG).is_file() else {}
    return find_reader(folder, config)[0] is not None


def open_checkpoint(
    folder: Path, paths: list[str], options: Any, progress: Progress | None, mmap: bool
) -> Checkpoint:
    index = (options.sharded_metadata or {}).get("weight_map", {})
    places = {tensor: folder / shard for tensor, shard in index.items()}
    return Checkpoint(folder, list(map(Path, paths)), progress, places=places, mapped=mmap)
