"""Memory for large weights."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def advise_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages, before `tensor` is first written. They load and stream faster."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    real = type(tensor) is torch.Tensor and tensor.is_cpu
    if advice is not None and real and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        length = (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skip)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), advice)  # a refusal is harmless
    return tensor
