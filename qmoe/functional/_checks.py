"""Checks of group lists and of the picks of a router, which several ops take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe._runtime.checks import (
    FLOATS,
    INDICES,
    can_read,
    check,
    check_rank,
    check_rows,
)


def check_groups(group_list: Tensor | None, device: torch.device) -> int:
    """Check the form of a group list, and return how many groups it has. None is one group."""
    groups = 1 if group_list is None else check_rank("group_list", group_list, "G")[0]
    if groups == 0:
        raise ValueError("group_list: expected at least one group")
    check("group_list", group_list, (groups,), INDICES, device)
    return groups


def group_slices(group_list: Tensor | Sequence[int] | None, rows: int) -> list[slice]:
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


def check_indices(name: str, indices: Tensor, lowest: int, highest: int) -> None:
    """Check that all are from `lowest` to `highest`, if their values can be read."""
    if can_read(indices) and indices.numel():
        for found in map(int, indices.aminmax()):
            if not lowest <= found <= highest:
                raise ValueError(f"{name}: expected values from {lowest} to {highest}, got {found}")


def check_expert_ids(expert_ids: Tensor) -> None:
    if expert_ids.numel() and (lowest := int(expert_ids.min())) < 0:
        raise ValueError(
            f"expert_ids: expected no negative id (an id of E or more means skip), got {lowest}"
        )
