"""What a save may replace: only what qmoe wrote, and no tokenizer file that a user has edited."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qmoe._runtime.aliases import PathLike
from qmoe.checkpoint._folder import (
    INDEX,
    SINGLE,
    WEIGHT_ENTRIES,
    Listing,
    listing_of,
    matching,
    tokenizer_names,
    weight_files,
)
from qmoe.checkpoint._source import CONFIG, GENERATION_CONFIG, read_bytes, read_json
from qmoe.checkpoint._tensors import TensorFiles, name_some

_CLOCK_TICK = 2  # seconds, on the coarsest file system


def file_target(path: PathLike, key: str, holds: str) -> Path:
    """Where a file that a user named will be written. One that is there must have `key`."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: expected the name of a .safetensors file, not a folder")
    if target.exists() and (target.stat().st_size or not target.is_file()):
        if key not in (_metadata(target) or {}):
            raise FileExistsError(f"{path}: exists and holds something other than {holds}")
    elif target.name == SINGLE and target.with_name(INDEX).exists():
        raise FileExistsError(f"{path}: would hide the checkpoint beside it; choose another name")
    return target


def folder_target(folder: PathLike) -> Path:
    """Where a folder that a user named will be written."""
    target = Path(folder).expanduser().resolve()
    existing = next(path for path in (target, *target.parents) if path.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"{existing}: is a file, not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"{existing}: is read-only, so nothing can be saved in it")
    return target


def check_target(folder: PathLike) -> Path:
    """Refuse, ahead of time, a place that `save` would refuse."""
    if (target := folder_target(folder)).exists():
        own_model(target)
    return target


def own_model(folder: Path) -> list[str]:
    """The configs and weights that an earlier save left in `folder`. Anyone else's are refused."""
    files, own = listing_of(folder), []
    if CONFIG in files and isinstance(read_json(files[CONFIG]).get("qmoe"), dict):
        own = [CONFIG, GENERATION_CONFIG, *_own_weights(files)]
    if others := set(matching(files, CONFIG, GENERATION_CONFIG, *WEIGHT_ENTRIES)) - set(own):
        raise FileExistsError(
            f"{folder}: is not empty, and qmoe did not write its {name_some(others)}; "
            "choose another"
        )
    return [name for name in own if name in files]


def _own_weights(files: Listing) -> list[str]:
    """transformers passes the config's key on to what it saves, but not the weights' metadata."""
    usual = {name: files[name] for name in matching(files, SINGLE, INDEX)}
    try:
        shards, index, _ = weight_files(usual, {}, "")
    except (FileNotFoundError, ValueError):
        return []
    # A damaged one says nothing, and saving again is the way to mend it.
    found = (_metadata(files[name]) for name in shards if name in files)
    if any(metadata is not None and metadata.get("writer") != "qmoe" for metadata in found):
        return []
    return [*shards, index] if index else shards


def _metadata(path: Path) -> dict[str, str] | None:
    """None if it is no safetensors file."""
    try:
        with TensorFiles([path]) as files:
            return files.metadata
    except (FileNotFoundError, ValueError):
        return None


class TokenizerChange(NamedTuple):
    """How a model's tokenizer files go into a folder.

    Attributes:
        written, removed: the new files, and the old ones that go.
        record: the digests by which the next save will know qmoe's files.
        in_the_way: a user's files that stay, though the tokenizer is now another.
    """

    written: dict[str, bytes]
    removed: list[str]
    record: dict[str, str]
    in_the_way: list[str]


def change_tokenizer(folder: Path, new: Mapping[str, bytes]) -> TokenizerChange:
    """A model that has no tokenizer leaves the one that is there."""
    files = listing_of(folder)
    saved = read_json(files[CONFIG])["qmoe"] if CONFIG in files else {"files": {}}
    record, wanted = saved.get("files", {}), {name: _digest(data) for name, data in new.items()}
    names = {*tokenizer_names(files), *(files.keys() & {*record, *new})}
    # A user's file that is over the limit is refused here, since `load` would refuse the folder.
    present = {name: _digest(read_bytes(files[name])) for name in names}
    if not new:
        return TokenizerChange({}, [], record, [])
    if "files" not in saved:  # earlier releases kept no record, but wrote all of them at once
        # The weights tell when, even if the config has been edited since.
        dated = CONFIG, *matching(files, SINGLE, INDEX)
        then = min(files[name].stat().st_mtime for name in dated) + _CLOCK_TICK
        record = {n: present[n] for n in names & new.keys() if files[n].stat().st_mtime <= then}

    theirs = {name for name in present if present[name] != record.get(name)}
    another = any(wanted[name] not in (record.get(name), present.get(name)) for name in new)
    return TokenizerChange(
        written={name: data for name, data in new.items() if name not in theirs},
        removed=sorted(present.keys() - theirs),
        record={name: wanted[name] for name in new.keys() - theirs}
        | {name: record[name] for name in theirs & record.keys()},
        in_the_way=[name for name in theirs if another and present[name] != wanted.get(name)],
    )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
