"""The tensors of one or more safetensors files, read one at a time and accounted for."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import first_few
from qmoe._runtime.memory import allocate
from qmoe.checkpoint._source import refuse_lfs_pointer

_MOST_OPEN = 16  # a process may have 256 descriptors, and a large model has thousands of shards
_SAMPLE = 256  # bytes
Shape = Sequence[int] | None
Dtypes = Sequence[torch.dtype] | None

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def name_some(names: Iterable[str]) -> str:
    """The first few names in order, for a message."""
    return first_few(sorted(names))


def is_finite(tensor: Tensor) -> bool:
    """Whether it holds no NaN or infinity. No temporary of its size is made."""
    if not tensor.numel() or not tensor.is_floating_point():
        return True
    if tensor.dtype == torch.float8_e8m0fnu:
        return int(tensor.view(torch.uint8).max()) != 0xFF
    if tensor.dtype == torch.float8_e4m3fn:  # its two NaNs are the largest int8 and uint8
        return (
            int(tensor.view(torch.int8).max()) != 0x7F
            and int(tensor.view(torch.uint8).max()) != 0xFF
        )
    return all(map(math.isfinite, tensor.aminmax()))


def check_finite(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor):
        raise ValueError(f"{name}: holds NaN or infinity")


def _version(path: Path) -> object:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


class TensorFiles(ExitStack):
    """Safetensors files, for use in a ``with`` block. Only those read last are held open.

    Args:
        places: the file that counts for each name, where several have it.
        mapped: the tensors that are read are the files' own pages, until they are written to.

    Attributes:
        unused: the names that have not yet been claimed, read or skipped.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        progress: Progress | None = None,
        places: Mapping[str, Path] | None = None,
        mapped: bool = False,
    ) -> None:
        super().__init__()
        self.mapped = mapped
        self._mappings: dict[Path, Any] = {}
        self.metadata: dict[str, str] = {}
        self._open: dict[Path, Any] = {}  # the most recent last
        self._versions: dict[Path, object] = {}
        self._paths: dict[str, Path] = {}
        self._starts: dict[str, int] = {}  # in their files, once one has been needed
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self.callback(self._open.clear)
        self.callback(self._mappings.clear)  # each lasts as long as one of its tensors
        repeated: set[str] = set()
        for path in paths:
            repeated |= self._add(path, places or {})
        for path in paths:  # one that is still open would not be looked at again
            self._check_unchanged(path)
        if twice := [name for name in repeated if (places or {}).get(name) != self._paths[name]]:
            raise ValueError(
                f"{self._paths[min(twice)]}: repeats {name_some(twice)} from another file, "
                "and no index says which counts"
            )
        self.unused = set(self._paths)
        self._progress, self._done = progress, 0
        self._unread = {name: self.nbytes(name) for name in self._paths} if progress else {}
        self._total = sum(self._unread.values())

    def _add(self, path: Path, places: Mapping[str, Path]) -> set[str]:
        """Read a file's header. Returns the names that an earlier file has too."""
        if not path.is_file():
            raise FileNotFoundError(f"{path}: no such file")
        refuse_lfs_pointer(path)
        self._versions[path] = _version(path)
        file = self._file(path)
        repeated = self._paths.keys() & (names := file.keys())
        for name in names:
            if name not in repeated or places.get(name) == path:
                header = file.get_slice(name)
                self._headers[name] = tuple(header.get_shape()), header.get_dtype()
                self._paths[name] = path
        self.metadata |= file.metadata() or {}
        return repeated

    def _file(self, path: Path) -> Any:
        if (file := self._open.pop(path, None)) is None:
            try:
                # Unlike a mapping, pread leaves no source page resident or tied to the file.
                file = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path}: not a whole safetensors file ({error})") from error
            self._check_unchanged(path)
        if len(self._open) == _MOST_OPEN:
            del self._open[next(iter(self._open))]
        self._open[path] = file
        return file

    def _check_unchanged(self, path: Path) -> None:
        """Or a save at the same moment could give a model some weights of another."""
        if not path.exists() or _version(path) != self._versions[path]:
            raise ValueError(f"{path}: was changed while it was being read")

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def aliases(self, module: str) -> list[str]:
        """What a quantization config may call a module, beginning with its name in the files."""
        return [module]

    def _header(self, name: str) -> tuple[tuple[int, ...], str]:
        if name not in self._headers:
            raise ValueError(f"{name}: missing from the checkpoint")
        return self._headers[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._header(name)[0]

    def dtype(self, name: str) -> torch.dtype:
        if (code := self._header(name)[1]) not in DTYPES:
            raise ValueError(f"{name}: has dtype {code}, which qmoe does not read")
        return DTYPES[code]

    def nbytes(self, name: str) -> int:
        return math.prod(self.shape(name)) * self.dtype(name).itemsize

    def claim(self, name: str, shape: Shape = None, dtypes: Dtypes = None) -> None:
        """Check a tensor by its header, and count it as used."""
        if dtypes is not None and self.dtype(name) not in dtypes:
            raise ValueError(
                f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {self.dtype(name)}"
            )
        if shape is not None and self.shape(name) != tuple(shape):
            raise ValueError(f"{name}: expected shape {list(shape)}, got {list(self.shape(name))}")
        self.unused.discard(name)

    def read(self, name: str, shape: Shape = None, dtypes: Dtypes = None) -> Tensor:
        self.claim(name, shape, dtypes)
        self.skip(name)
        if self.mapped and self.nbytes(name):
            data = self._mapped_bytes(name, 0, self.nbytes(name))
            return data.view(self.dtype(name)).view(self.shape(name))
        return self._file(self._paths[name]).get_tensor(name)

    def _start(self, name: str) -> int:
        """Where it begins in its file. safetensors has checked the header, but does not tell."""
        if name not in self._starts:
            with (path := self._paths[name]).open("rb") as file:
                self._check_unchanged(path)
                size = int.from_bytes(file.read(8), "little")
                for key, entry in json.loads(file.read(size)).items():
                    if self._paths.get(key) == path:
                        self._starts[key] = 8 + size + entry["data_offsets"][0]
        return self._starts[name]

    def _mapped_bytes(self, name: str, offset: int, size: int) -> Tensor:
        """With a storage of their own, or copying or pickling them would take the whole file."""
        path, start = self._paths[name], self._start(name) + offset
        if start % self.dtype(name).itemsize:
            raise ValueError(f"{name}: is not aligned in {path}; load it without mmap")
        if path not in self._mappings:
            try:
                # Not shared: a write goes to a copy of its page, and never to the file. Unlike
                # Python's mmap, this keeps no descriptor open.
                pages = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
            except RuntimeError as error:
                raise OSError(f"{path}: could not be mapped ({error})") from error
            self._check_unchanged(path)
            self._mappings[path] = pages
        data = torch.empty(0, dtype=torch.uint8, device="cpu")
        return data.set_(self._mappings[path][start : start + size])

    def _read_into(self, buffer: memoryview, name: str, offset: int) -> None:
        """safetensors would read the whole tensor for a slice of it."""
        with (path := self._paths[name]).open("rb", buffering=0) as file:
            self._check_unchanged(path)
            file.seek(self._start(name) + offset)
            while buffer:
                if not (count := file.readinto(buffer)):
                    raise ValueError(f"{file.name}: was cut short while it was being read")
                buffer = buffer[count:]

    def read_rows(self, name: str, rows: range) -> Tensor:
        """A run of its first dimension, in memory that suits a weight."""
        count, *rest = self.shape(name)
        each = self.nbytes(name) // count
        if self.mapped:
            data = self._mapped_bytes(name, rows.start * each, len(rows) * each)
        else:
            data = allocate([len(rows) * each], torch.uint8, "cpu", huge_pages=True)
            self._read_into(data.numpy().data, name, rows.start * each)
        self.skip(name)
        return data.view(self.dtype(name)).view(len(rows), *rest)

    def sample(self, name: str, parts: int) -> bytes:
        """The first bytes of each of so many equal parts of a tensor."""
        each = self.nbytes(name) // parts
        pieces = [bytearray(min(each, _SAMPLE)) for _ in range(parts)]
        for i, piece in enumerate(pieces):
            self._read_into(memoryview(piece), name, i * each)
        return b"".join(pieces)

    def read_finite(self, name: str, rows: range | None = None) -> Tensor:
        """All of it, or this run of its first dimension."""
        if rows is None or len(rows) == self.shape(name)[0]:
            tensor = self.read(name)
        else:
            tensor = self.read_rows(name, rows)
        check_finite(name, tensor)
        return tensor

    def skip(self, name: str) -> None:
        self._header(name)
        self.unused.discard(name)
        if self._progress and name in self._unread:
            self._done += self._unread.pop(name)
            self._progress(self._done, self._total)

    def check_all_used(self) -> None:
        if self.unused:
            raise ValueError(f"{name_some(self.unused)}: in the checkpoint but not in the model")
