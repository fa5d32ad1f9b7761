"""Memory for large CPU tensors.

torch takes it from posix_memalign, and glibc cannot fit such a block into the hole that an equal
one has left. Left at that, the holes make a run of Granite up to a quarter larger.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Device = torch.device | str | None
Keep = Callable[[Tensor], Tensor]  # puts a tensor where it can wait: in memory, or on disk

LARGE = 1 << 18
_MAPPED_BY_MALLOC = 1 << 25  # from here on glibc leaves no holes
_CACHE_LINE = 64
# This leaves new bytes as they are, where `bytearray(n)` would clear them, on one thread.
_resize = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_ssize_t)(
    ("PyByteArray_Resize", ctypes.pythonapi)
)


class OutOfMemoryError(MemoryError, RuntimeError):
    """The host's memory has run out. Python calls that a MemoryError, and torch a RuntimeError."""


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: Device, *, huge_pages: bool = False
) -> Tensor:
    """An empty tensor that will live long, such as a weight or a cache: a mapping of its own.

    Args:
        huge_pages: for a tensor that will be filled. It then loads and streams faster.
    """
    probe = torch.empty(0, dtype=dtype, device=device)
    if torch.compiler.is_compiling() or type(probe) is not Tensor or not probe.is_cpu:
        return probe.new_empty(shape)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < LARGE or not hasattr(mmap, "MAP_PRIVATE"):
        return probe.new_empty(shape)

    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise _out_of_memory(shape, dtype) from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux takes this advice
        pages.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).resize_(shape)


def lasting_copy(tensor: Tensor) -> Tensor:
    """A copy that will outlive the temporaries around it, and so is kept out of their heap."""
    return allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def new_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty``, for what an op returns: from plain malloc, which reuses its holes."""
    dtype = dtype or like.dtype
    if type(like) is not Tensor or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    count = math.prod(shape)
    if (nbytes := count * dtype.itemsize) < LARGE:
        return like.new_empty(shape, dtype=dtype)
    try:
        if nbytes >= _MAPPED_BY_MALLOC:
            return like.new_empty(shape, dtype=dtype)
        _keep_holes()
        _resize(block := bytearray(), nbytes + _CACHE_LINE)
    except (MemoryError, RuntimeError) as error:  # Python's, and torch's
        raise _out_of_memory(shape, dtype) from error
    skip = -torch.frombuffer(block, dtype=torch.uint8).data_ptr() % _CACHE_LINE
    # resize_ rather than view, since autograd restricts what may be done to a view.
    return torch.frombuffer(block, dtype=dtype, count=count, offset=skip).resize_(shape)


def _out_of_memory(shape: Sequence[int], dtype: torch.dtype) -> OutOfMemoryError:
    size = math.prod(shape) * dtype.itemsize
    amount = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    return OutOfMemoryError(f"out of memory: cannot allocate {amount} for {list(shape)} of {dtype}")


@functools.cache
def _keep_holes() -> None:
    """glibc gives free memory back once it is twice the largest block that was ever freed.

    Each layer's results would then be paged in anew, which costs a tenth of Granite's prefill.
    """
    bytes(_MAPPED_BY_MALLOC - LARGE)  # the largest that counts; never touched


def release_holes() -> None:
    """Give the system the pages of glibc's holes, between phases whose blocks differ in size."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """For allocating: an inference tensor could not be written to once that mode has ended."""
    return (
        contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)
    )
