"""Keeping tensors on disk, where they can still be used as any others."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from qmoe.checkpoint._safetensors import raw_bytes, writing

Named = Iterable[tuple[str, Tensor]]
Gather = Callable[[Named], dict[str, Tensor]]  # `dict`, or else a `Scratch`'s `gather`

_ALIGNMENT = 64


class Scratch:
    """Moves tensors to mapped files without names, whose space is freed along with the tensors."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def gather(self, tensors: Named) -> dict[str, Tensor]:
        """As `dict`. Those that are in memory go to one file as they arrive."""
        found: dict[str, Tensor] = {}
        places: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}
        descriptor, path = tempfile.mkstemp(dir=self._folder)
        # Not through the mapping, where a full disk would kill the process.
        with writing(self._folder), open(descriptor, "wb") as file:
            for name, tensor in tensors:
                if not _is_in_memory(tensor):
                    found[name] = tensor
                    continue
                start = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(raw_bytes(tensor))
                places[name] = slice(start, file.tell()), tensor.dtype, tensor.shape
        data = torch.from_file(path, True, os.path.getsize(path), dtype=torch.uint8, device="cpu")
        with contextlib.suppress(PermissionError):  # on Windows it goes with the folder
            os.unlink(path)
        return found | {
            n: data[at].view(dtype).view(size) for n, (at, dtype, size) in places.items()
        }

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor in a file of its own."""
        return self.gather([("", tensor)])[""]

    def spill(self, tensors: Iterable[Tensor]) -> None:
        """As `keep`, in place."""
        for tensor in filter(_is_in_memory, tensors):
            tensor.data = self.keep(tensor)


def _is_in_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > 0 and tensor.untyped_storage().filename is None
