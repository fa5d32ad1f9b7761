"""Sorting tokens by expert where picks may be dropped: another rank's, or beyond a capacity.

`place_picks` gives each pick a row, `spread_tokens` fills the rows, and `mix_rows` sums them.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import INDICES, check, check_dtype, check_rank
from qmoe._runtime.memory import new_result
from qmoe.functional._checks import check_indices
from qmoe.functional._op import Gradients, define_op
from qmoe.functional._sort import mix_rows, sort_picks
from qmoe.kernels import ops

_MOST_ROWS = torch.iinfo(torch.int32).max


def place_picks(
    expert_ids: Tensor, first: int, num_experts: int, highest: int, capacity: int = 0
) -> tuple[Tensor, Tensor]:
    """Sort the picks ``[T, k]`` of the `num_experts` experts from `first` on, and drop the others.

    Args:
        highest: ids must be from -1 to this.
        capacity: unless 0, each expert has just so many rows, and its later picks are dropped.

    Returns:
        Each pick's row or -1, int32 ``[T * k]``, and how many picks each expert got before any
        was dropped, int64 ``[num_experts]``.
    """
    return _place_op(_PlaceArguments(expert_ids, first, num_experts, highest, capacity))


def spread_tokens(x: Tensor, places: Tensor, count: int) -> Tensor:
    """`count` rows, with ``rows[places[t, j]] = x[t]`` and zeros in the others.

    `x` is ``[T, ...]`` of any dtype. No row may be named twice. A place that is no row is skipped.
    """
    return _spread_op(_SpreadArguments(x, places, count))


class _PlaceArguments(NamedTuple):
    expert_ids: Tensor
    first: int
    num_experts: int
    highest: int
    capacity: int


def _place_outputs(a: _PlaceArguments) -> tuple[Tensor, Tensor]:
    ids = a.expert_ids
    check_rank("expert_ids", ids, "T", "k")
    check_dtype("expert_ids", ids.dtype, INDICES)
    if a.first < 0 or a.num_experts < 1:
        raise ValueError(f"num_experts: expected some, got {a.num_experts} from {a.first} on")
    if not 0 <= a.capacity * a.num_experts <= _MOST_ROWS:
        raise ValueError(f"capacity: expected rows that int32 can count, got {a.capacity} each")
    places = ids.new_empty((ids.numel(),), dtype=torch.int32)
    return places, ids.new_empty((a.num_experts,), dtype=torch.int64)


def _place_definition(a: _PlaceArguments) -> tuple[Tensor, Tensor]:
    check_indices("expert_ids", a.expert_ids, -1, a.highest)
    ids = a.expert_ids.long() - a.first
    kept = (ids >= 0) & (ids < a.num_experts)
    _, ends, places = sort_picks(ids.where(kept, a.num_experts), a.num_experts)
    counts = ends.diff(prepend=ends.new_zeros(1))
    if a.capacity:
        turn = places - (ends - counts)[ids.where(kept, 0)]
        places, kept = ids * a.capacity + turn, kept & (turn < a.capacity)
    return places.where(kept, -1).flatten(), counts


class _SpreadArguments(NamedTuple):
    x: Tensor
    places: Tensor
    size: int


def _spread_outputs(a: _SpreadArguments) -> Tensor:
    tokens, top_k = check_rank("places", a.places, "T", "k")
    check("x", a.x, (tokens, *a.x.shape[1:]), (a.x.dtype,), a.x.device)
    check("places", a.places, (tokens, top_k), INDICES, a.x.device)
    return new_result(a.x, (a.size, *a.x.shape[1:]))


def _spread_definition(a: _SpreadArguments) -> Tensor:
    x, places, size = a
    tokens = torch.arange(len(x), device=x.device)[:, None].expand_as(places)
    sources = tokens.new_full((size + 1,), len(x))
    sources[places.where((places >= 0) & (places < size), size)] = tokens
    # As bytes, since torch moves few of the narrow floats.
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    flat = flat.view(torch.uint8) if x.itemsize == 1 else flat
    rows = torch.cat([flat, flat.new_zeros(1, flat.shape[1])]).index_select(0, sources[:size])
    return (rows.view(x.dtype) if x.itemsize == 1 else rows).view(size, *x.shape[1:])


def _spread_gradient(grad: Tensor, wanted: Collection[str], a: _SpreadArguments) -> Gradients:
    """Summed in fp32, which indexing's own gradient is not."""
    rows = grad.reshape(a.size, math.prod(a.x.shape[1:]))
    return {"x": mix_rows(rows, a.places, ((a.places >= 0) & (a.places < a.size)).float())}


_place_op = define_op(
    "place_picks",
    _PlaceArguments,
    outputs=_place_outputs,
    definition=_place_definition,
    kernel=lambda out, a: ops.place(out, a.expert_ids, a.first, a.highest, a.capacity),
    only_on="cpu",
    differentiable=False,
)
_spread_op = define_op(
    "spread_tokens",
    _SpreadArguments,
    outputs=_spread_outputs,
    definition=_spread_definition,
    kernel=lambda out, a: ops.spread(out, a.x, a.places),
    only_on="cpu",
    gradient=_spread_gradient,
)
