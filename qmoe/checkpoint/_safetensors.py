"""Writing one safetensors file."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._tensors import DTYPES

_PAGE = 4096


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """A failure names `path`, since that of a write does not say which disk is full."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"{path}: could not be written ({error})") from error


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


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
    with writing(path):
        save_file(ready, path, {"format": "pt", **metadata})
    _sort_metadata(path)
    path.chmod(mode)


def write_aligned(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    """As `write_tensors`, with each tensor aligned as well as its size is, up to a page.

    safetensors aligns to 8 bytes at most, and half of a kernel's loads would cross a cache line.
    The format allows no gaps, so the header is padded, and the roundest sizes come first.
    """
    names = sorted(tensors, key=lambda name: (-math.gcd(tensors[name].nbytes, _PAGE), name))
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: Json = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in codes:
            raise ValueError(f"{name}: has dtype {tensor.dtype}, which qmoe does not read")
        span = end, (end := end + tensor.nbytes)
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE)
    with writing(path), path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(raw_bytes(tensors[name]))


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
