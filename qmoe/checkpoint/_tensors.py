"""The tensors of one or more safetensors files, read one at a time and accounted for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qmoe.checkpoint._source import read_json
from qmoe.models._generation import Progress

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def weight_files(folder: Path) -> list[Path]:
    """In transformers' order of preference."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise FileNotFoundError(f"{folder}: has no {SINGLE} or {INDEX}; only safetensors are read")
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or any(Path(str(s)).name != s for s in shards.values()):
        raise ValueError(f"{folder / INDEX}: expected a weight_map that names files beside it")
    return [folder / shard for shard in sorted(set(shards.values()))]


def name_some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class TensorFiles(ExitStack):
    """Use it in a ``with`` block. `unused` holds the names that were neither read nor skipped."""

    def __init__(self, paths: Sequence[Path], progress: Progress | None = None) -> None:
        super().__init__()
        self.metadata: dict[str, str] = {}
        self._files: dict[str, Any] = {}
        with ExitStack() as opened:
            for path in paths:
                self._add(path, opened)
            self.push(opened.pop_all())
        self.unused = set(self._files)
        self._progress, self._done = progress, 0
        self._total = sum(map(self.nbytes, self._files)) if progress else 0

    def _add(self, path: Path, opened: ExitStack) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"{path}: no such file")
        try:
            # Unlike a mapping, pread leaves no source page resident or tied to the file.
            file = opened.enter_context(safe_open(path, "pt", backend="pread"))
        except SafetensorError as error:
            raise ValueError(f"{path}: not a whole safetensors file ({error})") from error
        names = file.keys()
        if twice := self._files.keys() & names:
            raise ValueError(f"{path}: repeats {name_some(twice)} from another file")
        self._files |= dict.fromkeys(names, file)
        self.metadata |= file.metadata() or {}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def _header(self, name: str) -> Any:
        if name not in self._files:
            raise ValueError(f"{name}: missing from the checkpoint")
        return self._files[name].get_slice(name)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header(name).get_shape())

    def dtype(self, name: str) -> torch.dtype:
        code = self._header(name).get_dtype()
        if code not in _DTYPES:
            raise ValueError(f"{name}: has dtype {code}, which qmoe does not read")
        return _DTYPES[code]

    def nbytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.dtype(name).itemsize

    def read(
        self,
        name: str,
        shape: Sequence[int] | None = None,
        dtypes: Sequence[torch.dtype] | None = None,
    ) -> Tensor:
        """The tensor, once its shape and dtype are found to be as expected."""
        if dtypes is not None and self.dtype(name) not in dtypes:
            raise ValueError(
                f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {self.dtype(name)}"
            )
        if shape is not None and self.shape(name) != tuple(shape):
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(self.shape(name))}")
        self.skip(name)
        return self._files[name].get_tensor(name)

    def skip(self, name: str) -> None:
        self._header(name)
        if self._progress and name in self.unused:
            self._done += self.nbytes(name)
            self._progress(self._done, self._total)
        self.unused.discard(name)

    def check_all_used(self) -> None:
        if self.unused:
            raise ValueError(f"{name_some(self.unused)}: in the checkpoint but not in the model")
