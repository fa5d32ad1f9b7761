"""Small copies between the host and a device, which wait for no work queued after them."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.devices import on_gpu


def staged(values: Sequence[int], device: torch.device) -> Tensor:
    """int64 on the host, for a non-blocking copy to `device`.

    From pageable memory the driver may wait for the stream. torch does not hand pinned memory out
    again until the copy has run.
    """
    return torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def upload(values: Sequence[int], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=on_gpu(device))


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
