"""Bringing the experts' rows back to their tokens, as weighted sums."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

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
from qmoe.functional import check_indices, mix_rows
from qmoe.npu._common import check_integers, is_any, renaming


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """``y[t] = sum_j probs[t, j] * permuted_tokens[sorted_indices[t * k + j]]``, with gradients.

    Args:
        sorted_indices: the row of each pick. A pick adds nothing if its row is -1 or was cut off,
            or if its weight is 0.
        probs: ``[T, k]``. Without it nothing is summed, and each pick gets a row of its own.
        padded_mode, restore_shape: only False, where the shape is not used.
    """
    if padded_mode:
        raise ValueError("padded_mode: True is not supported")
    rows, places = permuted_tokens, sorted_indices
    check_tensor("permuted_tokens", rows)
    check_tensor("sorted_indices", places)
    picks = check_rank("sorted_indices", places, "T * k")[0]
    if probs is None:
        return _reorder(rows, places)
    _check_weights("probs", probs, picks)
    with renaming(rows="permuted_tokens", places="sorted_indices", expert_weights="probs"):
        return mix_rows(rows, places.view(probs.shape), probs)


def npu_moe_finalize_routing(
    expanded_permuted_rows: Tensor,
    skip1: Tensor | None,
    skip2: Tensor | None,
    bias: Tensor | None,
    scales: Tensor | None,
    expanded_src_to_dst_row: Tensor,
    export_for_source_row: Tensor | None,
    drop_pad_mode: int | None = 0,
    k: int | None = 1,
) -> Tensor:
    """``y[t] = skip1[t] + skip2[t] + sum_j scales[t, j] * (row(t, j) + bias[expert(t, j)])``.

    Args:
        expanded_permuted_rows: ``[T * k, H]``, or ``[E, capacity, H]`` in modes 1 and 3.
        bias, export_for_source_row: ``[E, H]``, and the expert ids ``[T, k]`` that it needs.
        scales, k: ``[T, k]``, or else how many picks a token has, each with a weight of 1.
        expanded_src_to_dst_row: the row of each pick. A pick adds nothing, not even its bias, if
            its row is -1 or was cut off, or if its weight is 0.
        drop_pad_mode: in 0 and 1, pick `j` of token `t` is entry ``j * T + t``, as from
            `npu_moe_init_routing`. In 2 and 3 it is ``t * k + j``, as from its second version.
    """
    rows, places, ids = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    check_tensor("expanded_permuted_rows", rows)
    check_tensor("expanded_src_to_dst_row", places)
    check_choice("drop_pad_mode", mode := drop_pad_mode or 0, (0, 1, 2, 3))
    dimensions = ("E", "capacity", "H") if mode % 2 else ("T * k", "H")
    width = check_rank("expanded_permuted_rows", rows, *dimensions)[-1]
    picks, k = check_rank("expanded_src_to_dst_row", places, "T * k")[0], 1 if k is None else k
    check_integers(k=k)
    if scales is None:
        if k < 1 or picks % k:
            raise ValueError(f"k: expected a divisor of the {picks} picks, got {k}")
        scales = rows.new_ones((picks // k, k), dtype=torch.float32)
    tokens, top_k = _check_weights("scales", scales, picks)
    if not is_any(k, 1, top_k):
        raise ValueError(f"k: expected {top_k}, as in scales, got {k}")
    check("expanded_src_to_dst_row", places, (picks,), INDICES, rows.device)
    check("scales", scales, (tokens, top_k), FLOATS, rows.device)
    check("skip1", skip1, (tokens, width), FLOATS, rows.device)
    check("skip2", skip2, (tokens, width), FLOATS, rows.device)
    check("export_for_source_row", ids, (tokens, top_k), INDICES, rows.device)
    places = places.view(tokens, top_k) if mode >= 2 else places.view(top_k, tokens).T
    rows = rows.flatten(0, -2)

    terms = [skip for skip in (skip1, skip2) if skip is not None]
    if bias is not None:
        ids = _check_bias(bias, ids, rows)
        scales = scales.where(ids >= 0, 0)
        ids = ids.where((places >= 0) & (places < rows.shape[0]), -1)
        terms.append(mix_rows(bias, ids, scales, torch.float32))
    with renaming(rows="expanded_permuted_rows", places="expanded_src_to_dst_row"):
        y = mix_rows(rows, places, scales, torch.float32 if terms else None)  # to round only once
    for term in terms:
        y += term
    return y.to(rows.dtype)


def _check_weights(name: str, weights: Tensor, picks: int) -> torch.Size:
    check_tensor(name, weights)
    shape = check_rank(name, weights, "T", "k")
    if weights.numel() != picks:
        raise ValueError(f"{name}: expected a weight for each of {picks} picks, got {list(shape)}")
    return shape


def _check_bias(bias: Tensor, ids: Tensor | None, rows: Tensor) -> Tensor:
    """Return the ids, with -1 for those of finished tokens."""
    if ids is None:
        raise ValueError("export_for_source_row: expected the expert ids, since there is a bias")
    check_tensor("bias", bias)
    experts = check_rank("bias", bias, "E", "H")[0]
    check("bias", bias, (experts, rows.shape[1]), FLOATS, rows.device)
    check_indices("export_for_source_row", ids, -1, experts)
    return ids.where(ids < experts, -1)


def _reorder(rows: Tensor, places: Tensor) -> Tensor:
    """By indexing, whose gradient does not keep the rows alive."""
    count, picks = check_rank("permuted_tokens", rows, "T * k", "H")[0], places.shape[0]
    check_dtype("permuted_tokens", rows.dtype, FLOATS)
    check("sorted_indices", places, (picks,), INDICES, rows.device)
    check_indices("sorted_indices", places, -1, max(count, picks) - 1)
    kept = (places >= 0) & (places < count)
    if can_read(kept) and kept.all():
        return rows.index_select(0, places)
    return pad(rows, (0, 0, 0, 1)).index_select(0, places.where(kept, count))
