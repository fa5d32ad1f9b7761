"""What the adapters share: group lists, and errors in the caller's words."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qmoe._runtime.checks import (
    INDICES,
    can_read,
    check,
    check_choice,
    check_dtype,
    check_rank,
    check_tensor,
)

GroupList = Tensor | Sequence[int] | None


def is_any(size: object, *options: object) -> bool:
    """``size in options``, which torch.compile gets wrong for a fixed size among dynamic ones."""
    return any(size == option for option in options)


def check_integers(**values: object) -> None:
    """Each must be what torch takes for an int. Its own errors would name no argument."""
    for name, value in values.items():
        if not _is_scalar(value, int, "__index__"):
            raise TypeError(f"{name}: expected an int, got {value!r}")
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{name}: expected an int of 64 bits, got {value}")


def check_reals(**values: object) -> None:
    for name, value in values.items():
        if not _is_scalar(value, (int, float), "__float__"):
            raise TypeError(f"{name}: expected a number, got {value!r}")


def _is_scalar(value: object, kinds: type | tuple[type, ...], conversion: str) -> bool:
    """Python's own, or one of NumPy's or torch's."""
    return isinstance(value, kinds) or (
        hasattr(value, conversion) and not getattr(value, "ndim", 0)
    )


def _as_tensor(name: str, groups: GroupList, like: Tensor) -> Tensor:
    if groups is None:
        raise ValueError(f"{name}: expected a tensor that says which rows each group has")
    if isinstance(groups, Tensor):
        return groups
    try:
        return torch.tensor(groups, device=like.device)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name}: expected a tensor or a list of ints, got {groups!r}") from None


def ends_of(name: str, groups: GroupList, list_type: int, like: Tensor) -> Tensor:
    """A group list as ends. `list_type` is 0 if it holds them already, and 1 if it holds counts."""
    check_choice("group_list_type", list_type, (0, 1))
    ends = _as_tensor(name, groups, like)
    check_rank(name, ends, "G")
    check_dtype(name, ends.dtype, INDICES)
    return ends.cumsum(0) if list_type else ends


def ends_of_pairs(name: str, pairs: GroupList, groups: int, like: Tensor) -> Tensor:
    """Rows of ``[group, count]`` as ends. Those with a count of zero may name any group."""
    table = _as_tensor(name, pairs, like)
    check(name, table, (check_rank(name, table, "G", "2")[0], 2), INDICES, like.device)
    ids, counts = table.long().unbind(1)
    used = counts != 0
    ordered = (
        (ids == ids.where(used, 0).cummax(0).values.clamp(min=0)) & (ids < groups) & (counts > 0)
    )
    good = (ordered | ~used).all()
    if can_read(table) and not good:
        raise ValueError(
            f"{name}: expected groups from 0 to {groups - 1} and no negative count; any but "
            f"ascending order is not supported, got {table.tolist()}"
        )
    counts = counts.clamp(max=2**40)  # still too many, but no sum of them wraps around
    ends = counts.new_zeros(groups).index_add(0, ids.clamp(0, groups - 1), counts).cumsum(0)
    return ends.where(good, -1)  # which the kernels take as any other bad list


def axis_of(name: str, axis: int, tensor_name: str, tensor: Tensor) -> int:
    """One of a tensor's dimensions, counted from the first."""
    check_tensor(tensor_name, tensor)
    check_integers(**{name: axis})
    if not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(
            f"{name}: expected one of the {tensor.ndim} dimensions of {tensor_name}, got {axis}"
        )
    return axis % tensor.ndim


def batch_of(x: Tensor, weight: Tensor) -> torch.Size:
    """The leading dimensions of their product."""
    try:
        return torch.Size(torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2]))
    except RuntimeError:
        raise ValueError(
            f"weight: expected batch dimensions that broadcast with x's {list(x.shape[:-2])}, "
            f"got {list(weight.shape[:-2])}"
        ) from None


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """An error starts with the name of an op's argument. Put in the name that the caller used."""
    try:
        yield
    except (TypeError, ValueError) as error:
        pattern = rf"^({'|'.join(names)})(?=:| \()".replace("_", "[_ ]")
        message = re.sub(pattern, lambda found: names[found[0].replace(" ", "_")], str(error))
        raise (TypeError if isinstance(error, TypeError) else ValueError)(message) from None
