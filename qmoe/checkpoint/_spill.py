"""Keeping tensors on disk, where they can still be used as any others."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor


def spilled(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that is mapped from a file without a name, whose space is freed along with it."""
    if not tensor.numel():
        return tensor
    descriptor, path = tempfile.mkstemp(dir=folder)
    try:
        # Not through the mapping, where a full disk would kill the process.
        with open(descriptor, "wb") as file:
            file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error
    mapped = torch.from_file(path, True, tensor.numel(), dtype=tensor.dtype, device="cpu")
    with contextlib.suppress(PermissionError):  # on Windows it goes with the folder
        os.unlink(path)
    return mapped.view(tensor.shape)


def spill(tensors: Iterable[Tensor], folder: Path) -> None:
    """Move to disk, in place, those that are in memory."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.untyped_storage().filename is None:
            tensor.data = spilled(tensor, folder)
