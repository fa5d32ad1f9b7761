"""Loading someone else's checkpoint into a module that a user assembled."""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from torch import nn

from qmoe._runtime.aliases import PathLike
from qmoe.checkpoint._checkpoint import Checkpoint, find_checkpoint
from qmoe.checkpoint._importer import Importer
from qmoe.quantization import mark_smoothing, stored_smoothing

NameMap = Mapping[str, str] | Callable[[str], str]


def load_checkpoint(
    module: nn.Module,
    source: PathLike,
    names: NameMap | None,
    ignore: str | Iterable[str],
    activations: str | None,
    revision: str | None,
) -> None:
    """`load_weights` for a checkpoint: a folder, a name on the hub, or one file of it."""
    path, rename = Path(source).expanduser(), _renaming(names or {})
    if path.is_file():
        files = Checkpoint(path.parent, [path])
    else:
        files = Checkpoint(find_checkpoint(source, revision, whole=True), whole=True)

    def candidates(name: str) -> list[str]:
        name = rename(name)
        return list(dict.fromkeys([name, *files.disk_names(name)]))

    with files:
        stored = set(files.unused)
        importer = Importer(module, files, candidates, {}, activations)
        loaded = set(map(_layer_of, stored - files.unused))
        for pattern in [ignore] if isinstance(ignore, str) else ignore:
            # A leftover of a layer that is loaded may change its results, so it must be named.
            names_it = not re.search(r"[*?\]][^.]*$", pattern)
            for name in [name for name in files.unused if fnmatchcase(name, pattern)]:
                if names_it or _layer_of(name) not in loaded:
                    files.skip(name)
        importer.run()
    mark_smoothing(module, stored_smoothing(files.config.get("qmoe")))


def _layer_of(tensor: str) -> str:
    """All of a layer's experts count as one."""
    return re.sub(r"(?<=experts)\..*", "", tensor.rpartition(".")[0])


def _renaming(names: NameMap) -> Callable[[str], str]:
    if callable(names):
        return names
    if not isinstance(names, Mapping):
        raise TypeError(f"names: expected a dict or a function, got {type(names).__name__}")
    # Whole components only, the longest first, and in one pass, so that no result is renamed again.
    parts = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<![^.])(?:{parts})(?![^.])")

    def rename(name: str) -> str:
        renamed = pattern.sub(lambda found: names[found[0]], name)
        return ".".join(filter(None, [names.get("", ""), *renamed.split(".")]))

    return rename
