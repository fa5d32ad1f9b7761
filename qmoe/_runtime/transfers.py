"""Small copies between the host and a device, which wait for no work queued after them."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from qmoe._runtime.devices import on_gpu


def staged(values: Sequence[int], device: torch.device) -> Tensor:
    """int64 on the host, for a non-blocking copy to `device`.

    From pageable memory the driver may wait for the stream. torch does not hand pinned memory out
    again until the copy has run.
    """
    return torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def upload(values: Sequence[int], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=on_gpu(device))


def pinned_like(tensor: Tensor) -> Tensor:
    """Empty host memory that a card can copy to and from by itself."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def host_view(tensor: Tensor) -> Any:
    """A contiguous int64 CPU tensor's memory, to use without an op of torch while it stays."""
    return (ctypes.c_int64 * tensor.numel()).from_address(tensor.data_ptr())


class Marker:
    """A place in the current stream of a tensor's GPU."""

    def __init__(self, like: Tensor) -> None:
        with torch.cuda.device_of(like):
            self._event = torch.cuda.Event()
            self._event.record()

    def wait(self) -> None:
        """Until the GPU has done all that was queued before it."""
        self._event.synchronize()


def _start_copy(tensor: Tensor) -> Tensor:
    """torch gives such a copy pinned memory, which holds no values until the copy has run."""
    return tensor.to("cpu", non_blocking=True)


class Download:
    """Some tensors of one device, on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        queued = on_gpu(tensors[0].device)
        self._copies = [_start_copy(t) if queued else t.cpu() for t in tensors]
        self._marker = Marker(tensors[0]) if queued else None

    def wait(self) -> list[Tensor]:
        if self._marker is not None:
            self._marker.wait()
        return self._copies


class HostTracer:
    """A dispatch mode that records a step, and so has to be told what the host does in it."""

    def call_on_host(self, function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def refuse(self, why: str) -> None:
        raise NotImplementedError


def refuse_replay(why: str) -> None:
    """If a step is being recorded, it is unfit."""
    if isinstance(tracer := _get_current_dispatch_mode(), HostTracer):
        tracer.refuse(why)


def on_host(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """``function(*tensors)`` on CPU copies, with the result back on their device.

    A replayed step calls `function` again, so the shape of its result must stay the same.
    """
    device = tensors[0].device
    if on_gpu(device) and not torch.compiler.is_compiling():
        if isinstance(tracer := _get_current_dispatch_mode(), HostTracer):
            return tracer.call_on_host(function, tensors)
        if not torch.is_grad_enabled():  # one wait, where each plain copy would have its own
            result = function(*Download(tensors).wait())
            return pinned_like(result).copy_(result).to(device, non_blocking=True)
    return function(*(tensor.cpu() for tensor in tensors)).to(device)
