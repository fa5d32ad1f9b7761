"""Writing beside the target and moving into place, so that a failure loses nothing."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def _hidden_sibling(path: Path, purpose: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{purpose}-{uuid.uuid4().hex[:8]}")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def file_target(path: str | os.PathLike[str]) -> Path:
    """Where a file that a user named will be written."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: expected the name of a .safetensors file, not a folder")
    return target


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    """Write a safetensors file. Equal tensors and metadata give equal bytes."""
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone
    ready = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors refuses tensors that overlap, as those of a shared layer do.
    reached = 0
    for name, tensor in sorted(ready.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < reached:
            ready[name] = tensor.clone()
        reached = max(reached, tensor.data_ptr() + tensor.nbytes)
    try:
        save_file(ready, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"{path}: could not be written ({error})") from error
    _sort_metadata(path)
    path.chmod(mode)


def _sort_metadata(path: Path) -> None:
    """safetensors writes it in a random order, so equal models would not give equal files."""
    with path.open("rb+") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        if len(text) <= size:
            file.seek(8)
            file.write(text.ljust(size))


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A file that replaces `path` if the block succeeds."""
    staging = _hidden_sibling(path, "partial")
    try:
        yield staging
        _flush(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextlib.contextmanager
def staged_folder(folder: Path, superseded: Callable[[str], bool]) -> Iterator[Path]:
    """A folder that replaces `folder` if the block succeeds.

    Entries of the old folder are carried over, unless they were written anew or are `superseded`.
    """
    staging, previous = _hidden_sibling(folder, "partial"), _hidden_sibling(folder, "previous")
    staging.mkdir()
    try:
        yield staging
        for path in staging.iterdir():
            _flush(path)
        if folder.exists():
            written = {path.name for path in staging.iterdir()}

            def dropped(directory: str, names: list[str]) -> list[str]:
                top = Path(directory) == folder
                return [name for name in names if top and (name in written or superseded(name))]

            shutil.copytree(folder, staging, True, dropped, _link_or_copy, dirs_exist_ok=True)
            folder.rename(previous)
        staging.rename(folder)
    finally:
        if previous.exists() and not folder.exists():
            previous.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(previous, ignore_errors=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
