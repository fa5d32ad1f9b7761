"""The lightning indexer and sparse attention."""

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import check_choice, check_dtype, check_rank
from qmoe.functional import HIFLOAT8
from qmoe.npu._common import renaming
from qmoe.npu._dtypes import dtype_named

_UNLIMITED = 2**63 - 1
_DIMENSIONS = {"BSND": ("B", "S"), "TND": ("T",), "PA_BSND": ("blocks", "block_size")}


def _check_options(
    query: Tensor,
    layout_query: str,
    layout_name: str,
    layout: str,
    table: Tensor | None,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
) -> None:
    check_choice("layout_query", layout_query, ("BSND", "TND"))
    check_choice(layout_name, layout, (layout_query, "PA_BSND"))
    check_rank("query", query, *_DIMENSIONS[layout_query], "H", "D")
    if (table is None) == (layout == "PA_BSND"):
        raise ValueError(
            f"block_table: expected a tensor if and only if {layout_name} is 'PA_BSND'"
        )
    check_choice("sparse_mode", sparse_mode, (0, 3))
    check_choice("pre_tokens", pre_tokens, (_UNLIMITED,))
    check_choice("next_tokens", next_tokens, (_UNLIMITED,))


def _one_head(name: str, tensor: Tensor, layout: str, *trailing: str) -> Tensor:
    """Drop the dimension of the single key head."""
    leading = _DIMENSIONS[layout]
    if tensor.ndim != len(leading) + 1 + len(trailing) or tensor.shape[len(leading)] != 1:
        expected = ", ".join([*leading, "1", *trailing])
        raise ValueError(f"{name}: expected shape [{expected}], got {list(tensor.shape)}")
    return tensor.select(len(leading), 0)


def _codes(name: str, tensor: Tensor, named: torch.dtype | int | None) -> Tensor:
    if dtype_named(f"{name}_dtype", named, (HIFLOAT8, tensor.dtype)) == HIFLOAT8:
        check_dtype(f"{name} (HiFloat8)", tensor.dtype, (torch.uint8, torch.int8))
        return tensor.view(torch.uint8)
    check_dtype(f"{name} (without {name}_dtype)", tensor.dtype, (torch.int8, torch.float8_e4m3fn))
    return tensor


def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    query_dtype: torch.dtype | int | None = None,
    key_dtype: torch.dtype | int | None = None,
) -> Tensor:
    """`functional.lightning_indexer`, with a dimension for the key head: int32 ``[..., 1, k]``.

    Args:
        query_quant_mode, key_quant_mode: must be 0, a scale for each token and head.
        layout_query, layout_key: "BSND" or "TND", whose lengths are ends; keys also "PA_BSND".
        sparse_mode: 0 sees all keys, and 3 is causal.
        query_dtype, key_dtype: `hifloat8`, if that is what the bytes are.
    """
    check_choice("query_quant_mode", query_quant_mode, (0,))
    check_choice("key_quant_mode", key_quant_mode, (0,))
    _check_options(
        query,
        layout_query,
        "layout_key",
        layout_key,
        block_table,
        sparse_mode,
        pre_tokens,
        next_tokens,
    )
    with renaming(
        query_scale="query_dequant_scale",
        key_scale="key_dequant_scale",
        top_k="sparse_count",
        query_lengths="actual_seq_lengths_query",
        key_lengths="actual_seq_lengths_key",
    ):
        return functional.lightning_indexer(
            _codes("query", query, query_dtype),
            _one_head("key", _codes("key", key, key_dtype), layout_key, "D"),
            weights,
            sparse_count,
            query_scale=query_dequant_scale,
            key_scale=_one_head("key_dequant_scale", key_dequant_scale, layout_key),
            query_lengths=actual_seq_lengths_query,
            key_lengths=actual_seq_lengths_key,
            block_table=block_table,
            causal=sparse_mode == 3,
        ).unsqueeze(-2)


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`functional.sparse_attention`, in the layouts of `npu_quant_lightning_indexer`.

    Args:
        attention_mode: 0 or 2. Both use `value` as it is given.

    Returns:
        The output, then the softmax's maximum and sum, ``[B, 1, S, H]`` or ``[1, T, H]``. Those two
        are empty without `return_softmax_lse`.
    """
    check_choice("attention_mode", attention_mode, (0, 2))
    _check_options(
        query,
        layout_query,
        "layout_kv",
        layout_kv,
        block_table,
        sparse_mode,
        pre_tokens,
        next_tokens,
    )
    with renaming(
        indices="sparse_indices",
        keys_per_index="sparse_block_size",
        query_lengths="actual_seq_lengths_query",
        key_lengths="actual_seq_lengths_kv",
    ):
        out, peak, total = functional.sparse_attention(
            query,
            _one_head("key", key, layout_kv, "D"),
            _one_head("value", value, layout_kv, "D"),
            _one_head("sparse_indices", sparse_indices, layout_query, "k"),
            scale_value,
            query_rope=query_rope,
            key_rope=None if key_rope is None else _one_head("key_rope", key_rope, layout_kv, "R"),
            query_lengths=actual_seq_lengths_query,
            key_lengths=actual_seq_lengths_kv,
            block_table=block_table,
            causal=sparse_mode == 3,
            keys_per_index=sparse_block_size,
            sinks=sinks,
        )
    if not return_softmax_lse:
        return out, peak.new_empty(0), total.new_empty(0)
    return out, peak.unsqueeze(-3), total.unsqueeze(-3)
