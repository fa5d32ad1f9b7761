"""What the adapters share: group lists, and errors in the caller's words."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from qmoe._runtime.checks import INDICES, check_choice, check_dtype, check_rank

GroupList = Tensor | Sequence[int] | None


def ends_of(name: str, groups: GroupList, list_type: int, like: Tensor) -> Tensor:
    """A group list as ends. `list_type` is 0 if it holds them already, and 1 if it holds counts."""
    check_choice("group_list_type", list_type, (0, 1))
    if groups is None:
        raise ValueError(f"{name}: expected a tensor that says which rows each group has")
    ends = groups if isinstance(groups, Tensor) else torch.tensor(groups, device=like.device)
    check_rank(name, ends, "G")
    check_dtype(name, ends.dtype, INDICES)
    return ends.cumsum(0) if list_type else ends


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """An error starts with the name of an op's argument. Put in the name that the caller used."""
    try:
        yield
    except ValueError as error:
        pattern = rf"^({'|'.join(names)})(?=:| \()".replace("_", "[_ ]")
        message = re.sub(pattern, lambda found: names[found[0].replace(" ", "_")], str(error))
        raise ValueError(message) from None
