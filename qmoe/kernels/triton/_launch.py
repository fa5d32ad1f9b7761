"""Starting a kernel, and the sizes that go with it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from qmoe.kernels._arguments import SPAN
from qmoe.kernels._launches import Launch, observing

ENOUGH_PROGRAMS = 256  # two for each multiprocessor of a large card
CHANNELS_A_SPAN = tl.constexpr(SPAN)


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
    """``kernel(like, *args)``, on the card that holds `like`. It must begin with `await_inputs`."""
    if 0 in grid:
        return
    given = like, *(_constexprs(arg) if isinstance(arg, Constants) else arg for arg in args)
    options = {"enable_fp_fusion": True, "launch_pdl": generation(like.device) >= 9} | options
    if generation(like.device) != 9 and (warps := options.get("num_warps", 4)) >= 8:
        # Left to itself, ptxas spills there so that a multiprocessor holds one more program.
        options["maxnreg"] = min(255, 2048 // warps)
    with torch.cuda.device_of(like):
        compiled = kernel[grid](*given, **options)
    if (observer := observing.get()) is not None:
        observer.launches.append(Launch(compiled, (*grid, 1, 1)[:3], given))


def scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory between an op's kernels, which nothing but a kernel may write."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (observer := observing.get()) is not None:
        observer.scratch.append(tensor)
    return tensor


@triton.jit
def await_inputs() -> None:
    """From Hopper on, a kernel starts while the one before it is running, and waits for it here."""
    if tl.target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def depth_of(spans: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A row's length; see `SPAN`."""
    return spans * CHANNELS_A_SPAN + FORM.rest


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
