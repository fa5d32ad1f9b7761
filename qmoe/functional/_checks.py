"""Argument checks. Every error names the argument and says what was expected."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qmoe.formats._device import on_gpu

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32)


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be checked without stopping a compiler or waiting for a GPU."""
    return not (torch.compiler.is_compiling() or on_gpu(tensor.device))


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
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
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


def check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    if value not in allowed:
        raise ValueError(f"{name}: expected {' or '.join(map(repr, allowed))}, got {value!r}")


def check_flag(name: str, value: object) -> None:
    """A string is refused, since it is most likely a scheme that landed in the wrong place."""
    if isinstance(value, str) or value not in (False, True):
        raise TypeError(f"{name}: expected True or False, got {value!r}; scheme= is a keyword")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name}: expected a positive int, got {size!r}")


def check_groups(group_list: Tensor | None, device: torch.device) -> int:
    """Check the form of a group list, and return how many groups it has. None is one group."""
    groups = 1 if group_list is None else check_rank("group_list", group_list, "G")[0]
    if groups == 0:
        raise ValueError("group_list: expected at least one group")
    check("group_list", group_list, (groups,), INDICES, device)
    return groups


def group_slices(group_list: Tensor | None, rows: int) -> list[slice]:
    """The rows of each group, once the values of the list have been checked."""
    if group_list is None:
        return [slice(0, rows)]
    ends = [int(end) for end in group_list]
    slices = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    for group, run in enumerate(slices):
        if not run.start <= run.stop <= rows:
            raise ValueError(
                f"group_list: expected groups of zero or more rows, within the {rows} rows there "
                f"are, but group {group} would start at row {run.start} and end at {run.stop}"
            )
    return slices


def check_picks(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    """Check tokens ``[..., H]``, and the form of their routing, ``[..., k]``."""
    picks = *check_rows("x", x)[:-1], expert_ids.shape[-1] if expert_ids.ndim else 1
    check("expert_ids", expert_ids, picks, INDICES, x.device)
    check("expert_weights", expert_weights, picks, FLOATS, x.device)


def picks_as_rows(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> list[Tensor]:
    """`check_picks`, and then all three as ``[T, ...]``."""
    check_picks(x, expert_ids, expert_weights)
    tokens = math.prod(x.shape[:-1])
    return [t.reshape(tokens, t.shape[-1]) for t in (x, expert_ids, expert_weights)]


def check_expert_ids(expert_ids: Tensor) -> None:
    if expert_ids.numel() and (lowest := int(expert_ids.min())) < 0:
        raise ValueError(
            f"expert_ids: expected no negative id (an id of E or more means skip), got {lowest}"
        )


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """A ValueError from the block gets `place` before its message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}{error}") from error


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
