"""Argument checks. Every error names the argument and says what was expected."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.devices import on_gpu

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

INDICES = (torch.int64, torch.int32)


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be checked without stopping a compiler or waiting for a GPU."""
    return not (torch.compiler.is_compiling() or on_gpu(tensor.device))


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise ValueError(f"{name}: expected dtype {' or '.join(map(str, allowed))}, got {dtype!r}")


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")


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
        check_tensor(name, tensor)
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


def check_settings_are(config: Mapping[str, Any], **supported: object) -> None:
    """Each of these keys of a model's config must have that value, or be null or absent."""
    for key, value in supported.items():
        found = config.get(key)
        if found not in (None, value) and (found or value):  # any empty value turns a feature off
            only = f"only {value!r} is supported" if value is not None else "it is not supported"
            raise ValueError(f"{key} is {found!r}; {only}")


def check_flag(name: str, value: object) -> None:
    """A string is refused, since it is most likely a scheme that landed in the wrong place."""
    if isinstance(value, str) or value not in (False, True):
        raise TypeError(f"{name}: expected True or False, got {value!r}; scheme= is a keyword")


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name}: expected a function or None, got {value!r}")


def check_has_values(name: str, module: torch.nn.Module) -> None:
    """Refuse a module that is wholly on the meta device, before its results are read."""
    on_meta = (parameter.is_meta for parameter in module.parameters())
    if next(on_meta, False) and all(on_meta):
        raise ValueError(f"{name}: is on the meta device, which holds no values to compute with")


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name}: expected a positive int, got {size!r}")


def check_ints(name: str, values: Any) -> list[int]:
    """A new list of Python ints, from any sequence or tensor of integers. A mask is refused."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Iterable):
        raise TypeError(f"{name}: expected a sequence of ints, got {values!r}")
    items = [item.tolist() if hasattr(item, "tolist") else item for item in listed]
    if not all(isinstance(item, int) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{name}: expected ints, got {items}")
    return items


@contextlib.contextmanager
def prefixed(place: str) -> Iterator[None]:
    """A ValueError from the block gets `place` before its message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}{error}") from error


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
