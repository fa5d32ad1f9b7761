"""Reaching a GPU without making the host wait for it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

GPU_TYPES = {"cuda"}  # the tests add the CPU, on which Triton's interpreter runs the GPU's path

_copies = WeakIdKeyDictionary()


def on_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def capturing() -> bool:
    """Whether a CUDA graph is being captured. Then no value can pass to or from the host."""
    return (
        not torch.compiler.is_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def usable_device(device: torch.device | str | int | None) -> torch.device:
    """The CPU for None. torch's own errors for a missing card do not say what is missing."""
    try:
        found = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        raise ValueError(
            f"device: expected one like cpu, cuda or cuda:1, got {device!r}"
        ) from error
    if found.type == "cuda" and (found.index or 0) >= (count := torch.cuda.device_count()):
        built = torch.backends.cuda.is_built()
        why = f"torch sees {count} GPU(s)" if built else f"torch {torch.__version__} has no CUDA"
        raise RuntimeError(f"device: {found} is unavailable because {why}")
    return found


def index_tensor(values: Sequence[int], device: torch.device) -> Tensor:
    if capturing():  # a graph would read the host's copy long after it has gone
        each = [torch.full((1,), value, dtype=torch.int64, device=device) for value in values]
        return torch.cat([torch.empty(0, dtype=torch.int64, device=device), *each])
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def constant_on(device: torch.device, tensor: Tensor) -> Tensor:
    """A table that never changes. A GPU gets its copy once, and keeps it as long as the table."""
    if (
        not on_gpu(device)
        or torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()  # the copy would be a wrapper
    ):
        return tensor.to(device)
    copies = _copies.setdefault(tensor, {})
    if device not in copies:
        with torch.inference_mode(False):
            copies[device] = tensor.to(device, copy=True)
    return copies[device]
