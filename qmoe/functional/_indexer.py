"""The lightning indexer, which picks the keys that sparse attention will look at."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype
from qmoe.formats import decode_hifloat8
from qmoe.functional._op import define_op, detached
from qmoe.functional._sequences import check_layout, query_chunks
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
    layout = SequenceLayout(query_lengths, key_lengths, block_table, causal)
    arguments = _Arguments(query, key, weights, query_scale, key_scale, top_k, round_fp16, layout)
    return _op(detached(arguments))


class _Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    weights: Tensor
    query_scale: Tensor | None
    key_scale: Tensor | None
    top_k: int
    round_fp16: bool
    layout: SequenceLayout


def _outputs(a: _Arguments) -> Tensor:
    query, key = a.query, a.key
    check_layout(query, key, a.layout)
    check_dtype("query", query.dtype, _CODES)
    check_dtype("key", key.dtype, _CODES[:1] if query.dtype == torch.int8 else _CODES[1:])
    check("weights", a.weights, query.shape[:-1], FLOATS, query.device)
    check("query_scale", a.query_scale, query.shape[:-1], FLOATS, query.device)
    check("key_scale", a.key_scale, key.shape[:-1], FLOATS, query.device)
    if a.top_k < 1:
        raise ValueError(f"top_k: expected a positive int, got {a.top_k}")
    return query.new_empty((*query.shape[:-2], a.top_k), dtype=torch.int32)


def _values(codes: Tensor) -> Tensor:
    return decode_hifloat8(codes) if codes.dtype == torch.uint8 else codes.float()


def _definition(a: _Arguments) -> Tensor:
    queries, keys = _values(a.query).flatten(0, -3), a.key.flatten(0, -2)
    factors = (a.weights.float() * (1 if a.query_scale is None else a.query_scale)).flatten(0, -2)
    best = queries.new_full((len(queries), a.top_k), -1, dtype=torch.int32)

    for rows, key_rows, visible in query_chunks(a.query, a.key, a.layout):
        dots, factor = (queries[rows] @ _values(keys[key_rows]).T).relu(), factors[rows]
        if a.round_fp16:
            dots, factor = (dots / 1024).half().float(), factor.half().float()
        scores = (factor[..., None] * dots).sum(1)
        if a.key_scale is not None:
            scores *= a.key_scale.flatten()[key_rows]
        unseen = torch.arange(len(key_rows), device=queries.device) >= visible[:, None]
        # An ascending stable sort puts NaN last, and among NaNs the unseen keys.
        order = (-scores).masked_fill(unseen, torch.nan).argsort(dim=1, stable=True)
        best[rows, : len(key_rows)] = order.masked_fill(unseen, -1)[:, : a.top_k]
    return best.view(*a.query.shape[:-2], a.top_k)


def _kernel(out: Tensor, a: _Arguments) -> None:
    factors = a.weights, a.query_scale, a.key_scale
    ops.indexer(out, a.query, a.key, factors, a.layout, a.round_fp16)


_op = define_op(
    "lightning_indexer",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    differentiable=False,
)
