"""A failure as one line that names its cause."""

import errno
import os
import re
from collections.abc import Iterator

import torch

# torch raises a plain RuntimeError for most of these, so only its words tell.
_ON_THE_HOST = re.compile(
    "DefaultCPUAllocator|bad_alloc|size calculation overflowed|"
    + re.escape(os.strerror(errno.ENOMEM))
)
_ON_A_GPU = re.compile(r"(CUDA|HIP)\]?( error)?:? out of memory|CU\w+_ALLOC_FAILED")
_AMOUNT = re.compile(r"(?:allocate|mmap) (\d[\d,.]* ?(?:bytes|[kKMGTP]i?B))")
# These are raised with a sentence. Of the others, such as KeyError, the name says more.
_WORDED = ValueError, TypeError, RuntimeError, OSError, ImportError


def describe(error: BaseException) -> str:
    for cause in _causes(error):
        if memory := _exhausted_memory(cause):
            amount = _AMOUNT.search(str(cause))
            return (
                f"out of {memory}{f' while allocating {amount[1]}' if amount else ''}; a scheme "
                "with fewer bits, or fewer tokens at once, needs less"
            )
    text = " ".join(str(error).split())
    if text and isinstance(error, _WORDED):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _exhausted_memory(error: BaseException) -> str | None:
    words = str(error) if isinstance(error, RuntimeError | OSError) else ""
    if isinstance(error, MemoryError) or _ON_THE_HOST.search(words):
        return "memory"
    if isinstance(error, torch.OutOfMemoryError) or _ON_A_GPU.search(words):
        return "GPU memory"
    return None
