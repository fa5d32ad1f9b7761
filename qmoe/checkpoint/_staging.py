"""Writing so that a failure, or a kill at any moment, loses nothing.

A checkpoint is replaced inside its folder, where no other file is touched:

1. The new files are written to a hidden workplace.
2. The old files move to its `old`, config.json first.
3. The new files are renamed, all at once, to its `ready`.
4. They move into the folder, config.json last.

So a folder that has a config.json is whole. One that has none is whole together with `ready`, or
before that exists with `old`, and moving those files into it is all the repair there is.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from qmoe.checkpoint._source import CONFIG

WORKPLACE = ".qmoe-save"
_LOCK = "lock"
_RETRIES = 8


def files_aside(folder: Path, config: str = CONFIG) -> dict[str, Path]:
    """The checkpoint's files that are in the workplace, since a save is not done with them."""
    if (folder / config).exists():
        return {}
    ready, old = (_workplace_in(folder, config) / name for name in ("ready", "old"))
    aside = _files_in(ready if ready.exists() else old)
    return {name: path for name, path in aside.items() if not os.path.lexists(folder / name)}


@contextlib.contextmanager
def staged_checkpoint(folder: Path, config: str = CONFIG) -> Iterator[tuple[Path, list[str]]]:
    """An empty folder to write to, and a list for the names of the files that those supersede.

    One save at a time has `folder`, and finds it repaired. `config` takes config.json's part.
    """
    hidden = _workplace_in(folder, config)
    with _workplace(hidden, lambda: _move(files_aside(folder, config), folder, config)) as new:
        superseded: list[str] = []
        yield new, superseded
        for path in (written := _files_in(new)).values():
            _flush(path)
        taken = [folder / n for n in written.keys() - superseded if os.path.lexists(folder / n)]
        subfolders = {(folder / name).parent for name in (*written, *superseded)} - {folder}
        if taken := taken + list(filter(_is_foreign, subfolders)):
            raise FileExistsError(f"{min(taken)}: is in the way, and is no part of the model")
        old = {name: folder / name for name in superseded}
        _move(old, new.with_name("old"), config, config_first=True)
        new.rename(new.with_name("ready"))


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A file that replaces `path` if the block succeeds."""
    with _workplace(path.with_name(f".{path.name}{WORKPLACE}"), lambda: None) as new:
        yield (staging := new / path.name)
        _flush(staging)
        staging.replace(path)


def scratch_in(folder: Path) -> contextlib.AbstractContextManager[Path]:
    """An empty folder for temporary files. What a killed process left in it is cleared."""
    # After a failure its traceback keeps files mapped, which NFS and Windows refuse to remove.
    return _workplace(folder / f".scratch{WORKPLACE}", lambda: None, lenient=True)


@contextlib.contextmanager
def _workplace(hidden: Path, repair: Callable[[], None], lenient: bool = False) -> Iterator[Path]:
    """An empty folder in `hidden`. Before and after, `repair` takes out what must not be lost.

    Args:
        lenient: leave what cannot be removed for the next time.
    """

    def clear() -> None:
        repair()
        for path in hidden.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=lenient)

    if hidden.is_symlink():  # what it points to would be cleared
        raise FileExistsError(f"{hidden}: is a link, where a save needs a folder of its own")
    made = [
        folder for folder in (hidden, *hidden.parents) if folder == hidden or not folder.exists()
    ]
    try:
        with _locked(hidden / _LOCK):
            try:
                clear()
                yield Path(tempfile.mkdtemp(dir=hidden))
            finally:
                clear()
    finally:
        with contextlib.suppress(OSError):  # it stops at the first that holds something
            for folder in made:
                folder.rmdir()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Wait for any other save to this place. Where files cannot be locked, none is waited for."""
    if sys.platform == "win32":
        _make_folder(path.parent)
        yield
        return
    import fcntl

    while True:
        _make_folder(path.parent)
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(path.open("ab"))
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:  # the other save has just cleared up
                continue
            stack.callback(path.unlink, missing_ok=True)
            yield
            return


def _make_folder(folder: Path) -> None:
    """A save that ends removes its empty folders, and `mkdir` fails if that happens as it looks."""
    for _ in range(_RETRIES):
        with contextlib.suppress(FileExistsError, FileNotFoundError):
            return folder.mkdir(parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)  # an error that lasts has another cause


def _workplace_in(folder: Path, config: str) -> Path:
    """A model and an adapter may share a folder."""
    return folder / (WORKPLACE if config == CONFIG else f".{config}{WORKPLACE}")


def _is_foreign(subfolder: Path) -> bool:
    """Behind a link may be another model's files, and nothing can be renamed into a volume."""
    return subfolder.is_symlink() or subfolder.is_file() or os.path.ismount(subfolder)


def _files_in(folder: Path) -> dict[str, Path]:
    return {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if not p.is_dir()}


def _move(files: dict[str, Path], folder: Path, config: str, config_first: bool = False) -> None:
    for name in sorted(files, key=lambda name: (name == config) != config_first):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        files[name].rename(folder / name)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
