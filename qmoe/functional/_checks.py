"""Argument checks. Every error names the argument and says what was expected."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32)


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise ValueError(f"{name}: expected dtype {' or '.join(map(str, allowed))}, got {dtype}")


def check(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """Check a tensor, unless it is absent. `device` is that of the op's input."""
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        check_dtype(name, tensor.dtype, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name}: expected shape {list(shape)}, got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(
            f"{name}: expected on device {device}, like the input, got {tensor.device}"
        )


def check_rows(name: str, x: Tensor, dtypes: Sequence[torch.dtype] = FLOATS) -> torch.Size:
    """Check an input of shape ``[..., K]``, and return that shape."""
    shape = x.shape
    if x.dtype not in dtypes:
        check_dtype(name, x.dtype, dtypes)
    if not shape or shape[-1] == 0:
        raise ValueError(f"{name}: expected shape [..., K] with K > 0, got {list(shape)}")
    return shape


def check_rank(name: str, tensor: Tensor, *dimensions: str) -> torch.Size:
    """Check that a tensor has these dimensions, and return its shape."""
    shape = tensor.shape
    if len(shape) != len(dimensions):
        raise ValueError(f"{name}: expected shape [{', '.join(dimensions)}], got {list(shape)}")
    return shape


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name}: expected a positive int, got {size!r}")


def group_slices(group_list: Tensor, rows: int) -> list[slice]:
    """The rows of each group, once the values of the list have been checked."""
    ends = [int(end) for end in group_list]
    slices = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for group, run in enumerate(slices):
        if not run.start <= run.stop <= rows:
            raise ValueError(
                f"group_list: expected cumulative ends that never decrease, from 0 up to the "
                f"{rows} rows of x, but entry {group} is {run.stop} after {run.start}"
            )
    return slices


def check_expert_ids(expert_ids: Tensor) -> None:
    if expert_ids.numel() and (lowest := int(expert_ids.min())) < 0:
        raise ValueError(
            f"expert_ids: expected no negative id (an id of E or more means skip), got {lowest}"
        )
