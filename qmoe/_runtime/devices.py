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
    """The CPU for None, and an int numbers a GPU. torch's own errors do not say what is missing."""
    name = "cpu" if device is None else f"cuda:{device}" if type(device) is int else device
    try:
        found = torch.device(name)
    except (RuntimeError, TypeError):
        found = None
    # torch keeps an index in a byte, so it would take cuda:256 for cuda:0.
    if found is None or (isinstance(name, str) and str(found) != name):
        raise ValueError(f"device: expected one like cpu, cuda or cuda:1, got {device!r}")
    if found.type == "cuda":
        if not 0 <= (found.index or 0) < (count := torch.cuda.device_count()):
            built = torch.backends.cuda.is_built()
            why = (
                f"torch sees {count} GPU(s)" if built else f"torch {torch.__version__} has no CUDA"
            )
            raise RuntimeError(f"device: {found} is unavailable because {why}")
    elif found.type not in ("cpu", "meta"):
        try:
            torch.empty(1, device=found)
        except Exception as error:  # each kind of device has its own, some of a hundred lines
            why = f"torch {torch.__version__} cannot allocate there"
            raise RuntimeError(f"device: {found} is unavailable because {why}") from error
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
