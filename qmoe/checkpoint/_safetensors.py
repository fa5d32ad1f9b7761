"""Writing one safetensors file."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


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
