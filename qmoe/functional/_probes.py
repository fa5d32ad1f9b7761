"""Small random stand-ins for a matmul's arguments, which a GPU runs with the same compiled code.

Each is a recipe, so that it is cheap to make and can be a key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import QuantWeight, Scheme, Weight, codes_of, map_tensors, packing_of, round_into
from qmoe.kernels import MOST_GROUPED_ROWS, MOST_ROWS, SPAN


def small(size: int, *weights: Weight) -> int:
    """A few trips of a kernel's loop, several of these weights' groups, and the same remainder."""
    groups = [weight.scheme.group_size for weight in weights if isinstance(weight, QuantWeight)]
    return min(size, 2 * SPAN * ceil_div(max([SPAN, *groups]), SPAN) + size % SPAN)


def rows_like(count: int, groups: int | None = None) -> int:
    """Rows for each matrix that get the same tile as `count` for all."""
    each, most = (count, MOST_ROWS) if groups is None else (count / groups, MOST_GROUPED_ROWS)
    return min(1 << (ceil_div(count, groups or 1) - 1).bit_length(), most) + (each > most)


class Values(NamedTuple):
    """Floats of about 1, or integers from 0 to `largest`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    largest: int = 127

    def make(self, device: torch.device, dice: torch.Generator) -> Tensor:
        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        if self.dtype.is_floating_point:
            return values.normal_(generator=dice).to(device, self.dtype)
        return values.random_(self.largest + 1, generator=dice).to(device, self.dtype)


class Ends(NamedTuple):
    """A group list of uneven groups."""

    groups: int
    rows: int
    dtype: torch.dtype

    def make(self, device: torch.device, dice: torch.Generator) -> Tensor:
        ends = Values((self.groups,), self.dtype, self.rows).make(device, dice).sort().values
        return ends.index_fill_(0, ends.new_tensor([self.groups - 1]).long(), self.rows)


class Matrices(NamedTuple):
    """A weight. `dtype` is that of its floats or its scales."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    contiguous: bool
    scheme: Scheme | None = None
    offset: torch.dtype | None = None
    packing: str = "bytes"

    def make(self, device: torch.device, dice: torch.Generator) -> Weight:
        *stack, n, k = self.shape
        kinds = Values((2, n, k), torch.float32).make(dice.device, dice) * k**-0.5
        which = torch.arange(stack[0], device=device) % 2 if stack else 0

        def spread(tensor: Tensor) -> Tensor:
            chosen = tensor.to(device).view(torch.uint8)[which].view(tensor.dtype)
            return chosen if self.contiguous else chosen.mT.contiguous().mT

        if self.scheme is None:
            return spread(kinds.to(self.dtype))
        # Not by the CPU's kernel, which a machine with a card need not have built.
        round_into(weight := QuantWeight.zeros(kinds.shape, self.scheme, kinds.device), kinds)
        codes, offset = weight.codes, None
        if self.packing != "bytes":  # any bits are codes
            codes = codes.view(2, -1).view(torch.int32)
            codes = codes.view(2, n, -1) if self.packing == "words" else codes.view(2, -1, k)
        if self.offset is not None:
            offset = Values(weight.scale.shape, torch.int8, 3).make(dice.device, dice)
            offset = offset.to(self.offset)
        weight = weight._replace(codes=codes, scale=weight.scale.to(self.dtype), offset=offset)
        return map_tensors(weight, spread)


def like(tensor: Tensor | None, *shape: int) -> Any:
    return None if tensor is None else Values(shape, tensor.dtype)


def ends_like(ends: Tensor | None, rows: int) -> Any:
    return None if ends is None else Ends(len(ends), rows, ends.dtype)


def weight_like(weight: Weight, *shape: int) -> Any:
    contiguous = (codes := codes_of(weight)).is_contiguous() and codes.storage_offset() % 16 == 0
    if not isinstance(weight, QuantWeight):
        return Matrices(shape, weight.dtype, contiguous)
    offset = None if weight.offset is None else weight.offset.dtype
    packing = packing_of(weight.codes, weight.in_features)
    return Matrices(shape, weight.scale.dtype, contiguous, weight.scheme, offset, packing)
