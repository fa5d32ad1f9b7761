"""Starting a kernel, and the sizes that go with it."""

import functools
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

ENOUGH_PROGRAMS = 256  # two for each multiprocessor of a large card


class Constants:
    """The base of the frozen dataclasses that a kernel is compiled for."""


class _Constexprs:
    """`Constants` with each field a `tl.constexpr`, since Triton 3.6 trips over a bare int."""

    def __init__(self, source: Constants) -> None:
        self._text = repr(source)
        for name, value in vars(source).items():
            setattr(self, name, tl.constexpr(value))

    def __repr__(self) -> str:
        return self._text  # Triton's caches tell compilations apart by this


_constexprs = functools.cache(_Constexprs)


def launch(kernel: Any, grid: tuple[int, ...], like: Tensor, /, *args: Any, **options: Any) -> None:
    """``kernel(like, *args)``, on the card that holds `like`."""
    if 0 not in grid:
        given = [_constexprs(arg) if isinstance(arg, Constants) else arg for arg in args]
        with torch.cuda.device_of(like):
            kernel[grid](like, *given, **{"enable_fp_fusion": True} | options)


@functools.cache
def generation(device: torch.device) -> int:
    """8 for Ampere and Ada, 9 for Hopper, and so on."""
    return torch.cuda.get_device_capability(device)[0]


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def as_bytes(tensor: Tensor) -> Tensor:
    """A pointer to E4M3 does not compile for sm_80."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def block_for(size: int, least: int = 1, most: int = 1 << 20) -> int:
    """The power of two that covers `size`, within bounds."""
    return max(least, min(1 << max(size - 1, 0).bit_length(), most))
