"""Repeating each token once per pick, and sorting the copies by expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe._runtime.checks import (
    FLOATS,
    INDICES,
    can_read,
    check,
    check_choice,
    check_dtype,
    check_rank,
    check_tensor,
)
from qmoe.functional import check_indices, place_picks, spread_tokens
from qmoe.npu._common import check_integers, renaming
from qmoe.npu._dtypes import DType
from qmoe.npu._routing_quant import quantize_and_spread

_LAST = torch.iinfo(torch.int32).max
_ENDS, _COUNTS, _PAIRS = range(3)


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] | None = (),
    row_idx_type: int = 0,
    x_dtype: DType | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Repeat tokens ``[T, H]`` for their picks ``[T, k]``, sort them by expert, and quantize them.

    Args:
        expert_idx: an id of -1 or `expert_num` drops its pick.
        scale, offset, quant_mode: -1 keeps `x` as it is, and sorts the tokens' `scale` with it. 0
            is ``round(x * scale + offset)``. 1 is dynamic int8 of ``x * scale``, where `scale` is
            absent, ``[1, H]``, or has a row for each active expert. The manual lists the others.
        active_num: if positive, keeps only that many rows. The counts still include the rest.
        drop_pad_mode, expert_capacity: with 1, each expert gets just `expert_capacity` rows, so
            its later picks are dropped, and the rows are ``[expert_num, expert_capacity, H]``.
        expert_tokens_num_type: the group list holds ends (0), counts (1), or ``(expert, count)``
            for each expert that has rows, and then zeros, as ``[expert_num, 2]`` (2).
        expert_tokens_num_flag: changes nothing, since the group list is always returned.
        active_expert_range: ``[first, end]``. The picks of other experts are dropped.
        row_idx_type: 0 gives the row of each pick, or -1. 1 gives the pick in each row.
        x_dtype: what the bytes of `x` stand for, where torch has no such dtype.

    Returns:
        The rows ``[T * k, H]``, with zeros after the last group; the int32 index ``[T * k]``; the
        active experts' int64 group list; and the rows' dequant scales, or zeros.
    """
    picks = _check_picks("x", x, "expert_idx", expert_idx)
    check_integers(active_num=active_num, expert_num=expert_num, quant_mode=quant_mode)
    check_choice("drop_pad_mode", drop_pad_mode, (0, 1))
    check_choice("expert_tokens_num_type", expert_tokens_num_type, (_ENDS, _COUNTS, _PAIRS))
    check_choice("row_idx_type", row_idx_type, (0, 1))
    first, end = _active_experts(active_expert_range, expert_num)
    if active_num < -1:
        raise ValueError(f"active_num: expected -1 or more, got {active_num}")
    if expert_tokens_num_type == _PAIRS:
        _check_count("expert_num", expert_num)
    capacity, size = 0, min(active_num, picks) if active_num > 0 else picks
    if drop_pad_mode:
        _check_count("expert_capacity", expert_capacity)
        for name, used in (
            ("active_expert_range", first != 0 or end != expert_num),
            ("active_num", size < picks),
            ("row_idx_type", row_idx_type != 0),
            (
                "expert_tokens_num_type",
                expert_tokens_num_flag and expert_tokens_num_type != _COUNTS,
            ),
        ):
            if used:
                raise ValueError(f"{name}: this value is not supported with drop_pad_mode=1")
        capacity, size = expert_capacity, expert_num * expert_capacity

    with renaming(expert_ids="expert_idx", capacity="expert_capacity"):
        highest = expert_num if expert_num > 0 else _LAST
        index, counts = place_picks(expert_idx, first, end - first, highest, capacity)
    rows, scales = quantize_and_spread(
        x,
        index.view(expert_idx.shape),
        torch.full_like(counts, capacity) if capacity else counts,
        size,
        quant_mode,
        scale,
        offset,
        x_dtype,
    )
    if row_idx_type:
        index = expert_idx.where(expert_idx >= first, _LAST).flatten().argsort(stable=True).int()
    if capacity:
        rows = rows.unflatten(0, (expert_num, capacity))
    elif expert_tokens_num_type == _ENDS:
        counts = counts.cumsum(0)
    elif expert_tokens_num_type == _PAIRS:
        counts = _as_pairs(counts, first, expert_num)
    return rows, index, counts, scales


def npu_moe_init_routing(
    x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Repeat tokens ``[T, H]`` for their picks ``[T, k]``, and sort them by expert.

    Args:
        row_idx: ``[T, k]``, a number for each pick, as from `npu_moe_gating_top_k_softmax`. That
            number modulo `T` is its token.
        active_num: keeps the first ``min(active_num, T) * k`` rows.

    Returns:
        The rows, the row of each pick by its number ``[T * k]``, and the sorted ids ``[T * k]``.
    """
    picks = _check_picks("x", x, "expert_idx", expert_idx)
    tokens, top_k = expert_idx.shape
    check_tensor("row_idx", row_idx)
    check("row_idx", row_idx, (tokens, top_k), INDICES, x.device)
    check_integers(active_num=active_num)
    if active_num < 0:
        raise ValueError(f"active_num: expected 0 or more, got {active_num}")
    ids = _checked_ids("expert_idx", expert_idx)
    check_indices("row_idx", row_idx, 0, picks - 1)
    in_order, order = ids.flatten().sort(stable=True)
    numbers = row_idx.flatten()[order]
    places = _inverse(numbers.where((numbers >= 0) & (numbers < picks), picks))
    if can_read(places) and (places < 0).any():
        raise ValueError(f"row_idx: expected each number from 0 to {picks - 1} once")
    rows = spread_tokens(x, places.view(top_k, tokens).T, min(active_num, tokens) * top_k)
    return rows, places, in_order.int()


def npu_moe_compute_expert_tokens(sorted_expert_for_source_row: Tensor, num_expert: int) -> Tensor:
    """The ends of the experts' groups, from sorted ids. An id of `num_expert` is in no group."""
    ids, name = sorted_expert_for_source_row, "sorted_expert_for_source_row"
    check_tensor(name, ids)
    check_rank(name, ids, "T * k")
    check_dtype(name, ids.dtype, INDICES)
    _check_count("num_expert", num_expert)
    check_indices(name, ids, 0, num_expert)
    disordered = (ids[1:] < ids[:-1]).any()
    if can_read(ids) and disordered:
        raise ValueError(f"{name}: expected ids in rising order")
    experts = torch.arange(num_expert, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(ids.contiguous(), experts, right=True).to(ids.dtype)
    return ends.masked_fill(disordered | (ids[:1] < 0).any(), -1)  # no matmul takes such a list


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Repeat `tokens` ``[T, H]`` for their picks, and sort them by expert. It is differentiable.

    Args:
        indices: expert ids, ``[T, k]`` or ``[T]``.
        num_out_tokens: keeps so many rows, or if negative drops so many. None and 0 keep all.
        padded_mode: only False.

    Returns:
        The rows, and the int32 row of each pick ``[T * k]``. A dropped pick's is past the end.
    """
    if padded_mode:
        raise ValueError("padded_mode: True is not supported")
    check_tensor("indices", indices)
    ids = indices[:, None] if indices.ndim == 1 else indices
    picks = _check_picks("tokens", tokens, "indices", ids)
    wanted = 0 if num_out_tokens is None else num_out_tokens
    check_integers(num_out_tokens=wanted)
    if wanted < -picks:
        raise ValueError(f"num_out_tokens: cannot drop {-wanted} of {picks} rows")
    places = _inverse(_checked_ids("indices", ids).flatten().argsort(stable=True))
    size = min(wanted, picks) if wanted > 0 else picks + wanted
    return spread_tokens(tokens, places.view(ids.shape), size), places


def _check_picks(name: str, x: Tensor, ids_name: str, ids: Tensor) -> int:
    """Check tokens and their expert ids, and return how many picks there are."""
    check_tensor(name, x)
    check_tensor(ids_name, ids)
    tokens, top_k = check_rank(name, x, "T", "H")[0], check_rank(ids_name, ids, "T", "k")[1]
    if x.itemsize > 1:
        check_dtype(name, x.dtype, FLOATS)
    check(ids_name, ids, (tokens, top_k), INDICES, x.device)
    return tokens * top_k


def _check_count(name: str, count: int) -> None:
    check_integers(**{name: count})
    if not 1 <= count <= _LAST:
        raise ValueError(f"{name}: expected a positive int of 32 bits, got {count}")


def _checked_ids(name: str, ids: Tensor) -> Tensor:
    """Where a bad id cannot be refused it sorts last, so that it shifts no expert's rows."""
    check_indices(name, ids, 0, _LAST)
    return ids if can_read(ids) else ids.where(ids >= 0, _LAST).clamp(max=_LAST)


def _active_experts(given: Sequence[int] | None, expert_num: int) -> tuple[int, int]:
    if given is not None and not isinstance(given, list | tuple):
        raise TypeError(f"active_expert_range: expected a list [first, end], got {given!r}")
    if not given:
        _check_count("expert_num", expert_num)
        return 0, expert_num
    for expert in given:
        check_integers(active_expert_range=expert)
    if len(given) != 2 or not 0 <= given[0] < given[1] <= _LAST or 0 < expert_num < given[1]:
        raise ValueError(
            "active_expert_range: expected [first, end] with 0 <= first < end <= expert_num, "
            f"got {list(given)}"
        )
    return given[0], given[1]


def _inverse(order: Tensor) -> Tensor:
    """Of a permutation, as int32. A number that it lacks gets -1; its length stands for none."""
    count = order.shape[0]
    steps = torch.arange(count, dtype=torch.int32, device=order.device)
    return steps.new_full((count + 1,), -1).scatter_(0, order.long(), steps)[:count]


def _as_pairs(counts: Tensor, first: int, expert_num: int) -> Tensor:
    busy = counts > 0
    experts = torch.arange(counts.shape[0], device=counts.device) + first
    places = (busy.cumsum(0) - 1).where(busy, -1)
    return spread_tokens(torch.stack([experts, counts], 1), places[:, None], expert_num)
