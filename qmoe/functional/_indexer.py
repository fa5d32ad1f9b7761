"""The lightning indexer, which picks the keys that sparse attention will look at."""

from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype
from qmoe.formats import decode_hifloat8
from qmoe.functional._op import define_op
from qmoe.functional._sequences import SCHEMA, check_layout, each_queries
from qmoe.kernels import SequenceLayout, ops

_CODES = (torch.int8, torch.float8_e4m3fn, torch.uint8, *FLOATS)


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    top_k: int,
    *,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
    causal: bool = True,
    round_fp16: bool = False,
) -> Tensor:
    """For each query token, the positions of its sequence's `top_k` best keys, by this score:

        key_scale[j] * sum_h weights[i, h] * query_scale[i, h] * relu(query[i, h] . key[j])

    Args:
        query: padded ``[B, S, H, D]`` or packed ``[T, H, D]``: int8, float8_e4m3fn, HiFloat8 as
            uint8, or floats.
        key: padded ``[B, S2, D]`` or packed ``[T2, D]`` like the queries, or with a `block_table`
            paged, ``[blocks, block_size, D]``. It is int8 if and only if they are.
        weights, query_scale, key_scale: one for each ``D`` values of `query` or `key`.
        query_lengths, key_lengths: ``[B]``: each sequence's length, or if packed where it ends.
            Padded sequences are full by default.
        block_table: ``[B, n]``. Key `j` of sequence `b` is in block
            ``block_table[b, j // block_size]``. Entries that are not in use may hold anything.
        causal: the queries are the last tokens of their sequence, and see no later key.
        round_fp16: round the products and the weights to fp16 on the way, as Ascend does.

    Returns:
        int32 ``[B, S, top_k]`` or ``[T, top_k]``: best first, of equal scores the lower position
        first, NaN last, and then -1. Padding has only -1.
    """
    tensors = (
        t if t is None else t.detach() for t in (query, key, weights, query_scale, key_scale)
    )
    return _op(*tensors, top_k, round_fp16, query_lengths, key_lengths, block_table, causal)


def _outputs(query: Tensor, key: Tensor, *rest: Any) -> Tensor:
    weights, query_scale, key_scale, top_k, _, *layout = rest
    check_layout(query, key, SequenceLayout(*layout))
    check_dtype("query", query.dtype, _CODES)
    check_dtype("key", key.dtype, _CODES[:1] if query.dtype == torch.int8 else _CODES[1:])
    check("weights", weights, query.shape[:-1], FLOATS, query.device)
    check("query_scale", query_scale, query.shape[:-1], FLOATS, query.device)
    check("key_scale", key_scale, key.shape[:-1], FLOATS, query.device)
    if top_k < 1:
        raise ValueError(f"top_k: expected a positive int, got {top_k}")
    return query.new_empty((*query.shape[:-2], top_k), dtype=torch.int32)


def _values(codes: Tensor) -> Tensor:
    return decode_hifloat8(codes) if codes.dtype == torch.uint8 else codes.float()


def _definition(query: Tensor, key: Tensor, *rest: Any) -> Tensor:
    weights, query_scale, key_scale, top_k, round_fp16, *layout = rest
    queries, keys = _values(query).flatten(0, -3), _values(key).flatten(0, -2)
    factors = (weights.float() * (1 if query_scale is None else query_scale)).flatten(0, -2)
    best = queries.new_full((len(queries), top_k), -1, dtype=torch.int32)

    for rows, key_rows, visible in each_queries(query, key, SequenceLayout(*layout)):
        dots, factor = (queries[rows] @ keys[key_rows].T).relu(), factors[rows]
        if round_fp16:
            dots, factor = (dots / 1024).half().float(), factor.half().float()
        scores = (factor[..., None] * dots).sum(1)
        if key_scale is not None:
            scores *= key_scale.flatten()[key_rows]
        unseen = torch.arange(len(key_rows), device=query.device) >= visible[:, None]
        # An ascending stable sort puts NaN last, and among NaNs the unseen keys.
        order = (-scores).masked_fill(unseen, torch.nan).argsort(dim=1, stable=True)
        best[rows, : len(key_rows)] = order.masked_fill(unseen, -1)[:, :top_k]
    return best.view(*query.shape[:-2], top_k)


def _kernel(out: Tensor, query: Tensor, key: Tensor, *rest: Any) -> None:
    ops.indexer(out, query, key, rest[:3], SequenceLayout(*rest[5:]), round_fp16=rest[4])


_op = define_op(
    "lightning_indexer",
    "Tensor query, Tensor key, Tensor weights, Tensor? query_scale, Tensor? key_scale, "
    f"SymInt top_k, bool round_fp16, {SCHEMA}",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    differentiable=False,
)
