"""Attention over the keys that were chosen for each query token."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_dtype, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._sequences import check_layout, query_chunks
from qmoe.kernels import SequenceLayout, ops


class SparseAttentionResult(NamedTuple):
    """What `sparse_attention` returns. Only `out` has a gradient.

    The softmax's denominator is ``softmax_sum * exp(softmax_max)``.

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
    layout = SequenceLayout(query_lengths, key_lengths, block_table, causal)
    out, peak, total = _op(_Arguments(*tensors, scale, keys_per_index, layout))
    return SparseAttentionResult(out, peak.detach(), total.detach())


class _Arguments(NamedTuple):
    query: Tensor
    query_rope: Tensor | None
    key: Tensor
    key_rope: Tensor | None
    value: Tensor
    indices: Tensor
    sinks: Tensor | None
    scale: float
    keys_per_index: int
    layout: SequenceLayout


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    query, key, indices = a.query, a.key, a.indices
    check_layout(query, key, a.layout)
    heads, rows, device = query.shape[:-1], key.shape[:-1], query.device
    check_dtype("query", query.dtype, FLOATS)
    check_dtype("key", key.dtype, FLOATS)
    width = check_rows("value", a.value)[-1]
    check("value", a.value, (*rows, width), FLOATS, device)
    if (a.query_rope is None) != (a.key_rope is None):
        raise ValueError("query_rope: expected together with key_rope, or neither")
    if a.query_rope is not None:
        rotated = check_rows("query_rope", a.query_rope)[-1]
        check("query_rope", a.query_rope, (*heads, rotated), FLOATS, device)
        check("key_rope", a.key_rope, (*rows, rotated), FLOATS, device)
    check(
        "indices", indices, (*heads[:-1], indices.shape[-1] if indices.ndim else 1), INDICES, device
    )
    check("sinks", a.sinks, heads[-1:], FLOATS, device)
    if a.keys_per_index < 1:
        raise ValueError(f"keys_per_index: expected a positive int, got {a.keys_per_index}")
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


def _definition(a: _Arguments) -> tuple[Tensor, Tensor, Tensor]:
    query, value, sinks, size = a.query, a.value, a.sinks, a.keys_per_index
    queries, indices = _joined(query, a.query_rope).flatten(0, -3), a.indices.flatten(0, -2).long()

    def gather(stored: Tensor, rows: Tensor) -> Tensor:
        return (
            stored[rows]
            if stored.ndim == 2
            else stored[rows // stored.shape[1], rows % stored.shape[1]]
        )

    out = queries.new_zeros((*queries.shape[:2], value.shape[-1]))
    peaks, totals = (
        queries.new_full(queries.shape[:2], -torch.inf),
        queries.new_zeros(queries.shape[:2]),
    )

    for rows, key_rows, visible in query_chunks(query, a.key, a.layout):
        _check_indices(indices[rows], -(-len(key_rows) // size))
        within = torch.arange(min(size, len(key_rows)), device=query.device)
        chosen = (indices[rows, :, None] * size + within).flatten(1)
        usable = (chosen >= 0) & (chosen < visible[:, None])
        if not len(live := usable.any(1).nonzero()[:, 0]):
            continue
        tokens, usable, at = rows.start + live, usable[live], key_rows[(chosen * usable)[live]]
        keys = _joined(gather(a.key, at), None if a.key_rope is None else gather(a.key_rope, at))
        values = gather(value, at).float()
        # Zeroed, so that what an unusable key holds cannot reach a result or a gradient.
        seen_keys, seen_values = (t.where(usable[..., None], 0) for t in (keys, values))
        scores = (queries[tokens] @ seen_keys.mT * a.scale).where(usable[:, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None].expand(len(live), -1, 1)], -1)
        out[tokens] = scores.softmax(-1)[..., : at.shape[1]] @ seen_values
        peaks[tokens] = peak = scores.detach().amax(-1)
        totals[tokens] = (scores.detach() - peak[..., None]).exp().sum(-1)
    heads = query.shape[:-1]
    return out.view(*heads, value.shape[-1]), peaks.view(heads), totals.view(heads)


def _kernel(out: tuple[Tensor, Tensor, Tensor], a: _Arguments) -> None:
    tensors = a.query, a.query_rope, a.key, a.key_rope, a.value, a.indices, a.sinks
    ops.sparse_attention(out, *tensors, a.layout, a.scale, a.keys_per_index)


_op = define_op(
    "sparse_attention", _Arguments, outputs=_outputs, definition=_definition, kernel=_kernel
)
