"""Attention over the keys that were chosen for each query token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._sequences import SCHEMA, check_layout, each_queries
from qmoe.kernels import SequenceLayout, ops


class SparseAttentionResult(NamedTuple):
    """The softmax's denominator is ``softmax_sum * exp(softmax_max)``. Only `out` has a gradient.

    Attributes:
        out: ``[..., H, Dv]``.
        softmax_max, softmax_sum: fp32 ``[..., H]``; minus infinity and 0 where no key was usable.
    """

    out: Tensor
    softmax_max: Tensor
    softmax_sum: Tensor


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Tensor,
    scale: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    causal: bool = True,
    keys_per_index: int = 1,
    sinks: Tensor | None = None,
) -> SparseAttentionResult:
    """``softmax(scale * (query . key[j] + query_rope . key_rope[j])) @ value[j]`` over chosen `j`.

    All heads share one key head. Layouts, lengths, `block_table` and `causal` are those of
    `lightning_indexer`. A token with no usable key gives zeros.

    Args:
        query, query_rope: ``[..., H, D]`` and ``[..., H, R]``.
        key, key_rope, value: ``[..., D]``, ``[..., R]`` and ``[..., Dv]``.
        indices: ``[..., k]``, positions within the sequence and then -1. A repeat counts twice.
        keys_per_index: index `e` stands for this many keys, from ``e * keys_per_index`` on.
        sinks: ``[H]``, a score that joins each head's softmax and has no value.
    """
    tensors = query, query_rope, key, key_rope, value, indices, sinks
    out, peak, total = _op(
        *tensors, scale, keys_per_index, query_lengths, key_lengths, block_table, causal
    )
    return SparseAttentionResult(out, peak.detach(), total.detach())


def _outputs(
    query: Tensor, query_rope: Tensor | None, key: Tensor, key_rope: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    value, indices, sinks, _, keys_per_index, *layout = rest
    check_layout(query, key, SequenceLayout(*layout))
    heads, rows, device = query.shape[:-1], key.shape[:-1], query.device
    check_dtype("query", query.dtype, FLOATS)
    check_dtype("key", key.dtype, FLOATS)
    width = check_rows("value", value)[-1]
    check("value", value, (*rows, width), FLOATS, device)
    if (query_rope is None) != (key_rope is None):
        raise ValueError("query_rope: expected together with key_rope, or neither")
    if query_rope is not None:
        turned = check_rows("query_rope", query_rope)[-1]
        check("query_rope", query_rope, (*heads, turned), FLOATS, device)
        check("key_rope", key_rope, (*rows, turned), FLOATS, device)
    check(
        "indices", indices, (*heads[:-1], indices.shape[-1] if indices.ndim else 1), INDICES, device
    )
    check("sinks", sinks, heads[-1:], FLOATS, device)
    if keys_per_index < 1:
        raise ValueError(f"keys_per_index: expected a positive int, got {keys_per_index}")
    peak, total = (query.new_empty(heads, dtype=torch.float32) for _ in range(2))
    return new_result(query, (*heads, width)), peak, total


def _check_indices(indices: Tensor, limit: int) -> None:
    if len(outside := indices[(indices < -1) | (indices >= limit)]):
        raise ValueError(
            f"indices: expected -1 or a position below {limit}, the sequence's length, "
            f"got {int(outside[0])}"
        )
    if ((indices[:, :-1] == -1) & (indices[:, 1:] != -1)).any():
        raise ValueError("indices: expected every -1 to come after the positions of its row")


def _joined(plain: Tensor, rope: Tensor | None) -> Tensor:
    return plain.float() if rope is None else torch.cat([plain.float(), rope.float()], -1)


def _definition(
    query: Tensor, query_rope: Tensor | None, key: Tensor, key_rope: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    value, indices, sinks, scale, size, *layout = rest
    queries, keys = _joined(query, query_rope).flatten(0, -3), _joined(key, key_rope).flatten(0, -2)
    values, indices = value.float().flatten(0, -2), indices.flatten(0, -2).long()
    out = queries.new_zeros((*queries.shape[:2], value.shape[-1]))
    peaks, totals = (
        queries.new_full(queries.shape[:2], -torch.inf),
        queries.new_zeros(queries.shape[:2]),
    )

    for rows, key_rows, visible in each_queries(query, key, SequenceLayout(*layout)):
        _check_indices(indices[rows], -(-len(key_rows) // size))
        within = torch.arange(min(size, len(key_rows)), device=query.device)
        chosen = (indices[rows, :, None] * size + within).flatten(1)
        usable = (chosen >= 0) & (chosen < visible[:, None])
        if not len(live := usable.any(1).nonzero()[:, 0]):
            continue
        tokens, usable, at = rows.start + live, usable[live], key_rows[(chosen * usable)[live]]
        # Zeroed, so that what an unusable key holds cannot reach a result or a gradient.
        seen_keys, seen_values = (t[at].where(usable[..., None], 0) for t in (keys, values))
        scores = (queries[tokens] @ seen_keys.mT * scale).where(usable[:, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None].expand(len(live), -1, 1)], -1)
        out[tokens] = scores.softmax(-1)[..., : at.shape[1]] @ seen_values
        peaks[tokens] = peak = scores.detach().amax(-1)
        totals[tokens] = (scores.detach() - peak[..., None]).exp().sum(-1)
    heads = query.shape[:-1]
    return out.view(*heads, value.shape[-1]), peaks.view(heads), totals.view(heads)


def _kernel(out: tuple[Tensor, Tensor, Tensor], *arguments: Any) -> None:
    query, query_rope, key, key_rope, value, indices, sinks, scale, size, *layout = arguments
    tensors = query, query_rope, key, key_rope, value, indices, sinks
    ops.sparse_attention(out, *tensors, SequenceLayout(*layout), scale, size)


_op = define_op(
    "sparse_attention",
    "Tensor query, Tensor? query_rope, Tensor key, Tensor? key_rope, Tensor value, Tensor indices, "
    f"Tensor? sinks, float scale, SymInt keys_per_index, {SCHEMA}",
    returns="(Tensor, Tensor, Tensor)",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
)
