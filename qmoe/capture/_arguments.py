"""What tells one call from another: its arguments, and the settings that it runs under."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from qmoe._runtime.devices import on_gpu
from qmoe.cache import Cache
from qmoe.capture._reach import CONSTANTS
from qmoe.kernels import get_backend

GRADIENTS = "gradients are wanted; call it under torch.no_grad()"


class Arguments:
    """A call's arguments, sorted into its cache, its tensors and the rest."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._count, self._names = len(args), tuple(kwargs)
        self.values = [*args, *kwargs.values()]
        self.tensors = [value for value in self.values if isinstance(value, Tensor)]
        self.caches = [value for value in self.values if isinstance(value, Cache)]

    def call(self, run: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        values = [next(given) if isinstance(value, Tensor) else value for value in self.values]
        named = zip(self._names, values[self._count :], strict=True)
        return run(*values[: self._count], **dict(named))

    def why_not(self) -> str | None:
        if len(self.caches) > 1:
            return "the call has more than one cache"
        if not self.tensors or self.tensors[0].shape[1:2] != (1,):
            return "the call is not a step of one token"
        device = self.tensors[0].device
        for value in self.values:
            if type(value) is Tensor and value.device == device and value.layout == torch.strided:
                if value.requires_grad and torch.is_grad_enabled():
                    return GRADIENTS
            elif not isinstance(value, (Cache, *CONSTANTS)):
                return f"an argument is not a constant or a plain tensor on {device}"
        return None

    def form(self) -> tuple[Any, ...]:
        """What a recording has baked in of them."""
        return self._names, *map(_form_of, self.values)


def call_form(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    return Arguments(args, kwargs).form()


def _form_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    return () if isinstance(value, Cache) else (type(value), value)


def why_not_here(device: torch.device) -> str | None:
    """Whether something in this thread has to see each op, or the device cannot replay."""
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
    ):
        return "a torch mode or transform is watching the ops"
    if get_backend(device) == "torch":
        return "the backend is torch"
    if on_gpu(device) and os.environ.get("QMOE_CUDA_GRAPHS") == "0":
        return "QMOE_CUDA_GRAPHS is 0"
    return None


def settings(device: torch.device) -> Hashable:
    """torch's and qmoe's own switches, which decide what ops a step makes."""
    return (
        get_backend(device),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        stream(device),
    )


def stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
