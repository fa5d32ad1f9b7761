"""Attention in fp32 for 16-bit models on a CPU, where torch's 16-bit kernel is far slower."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_MARK = "_qmoe_fp32_attention"
_HAS_BF16_PRODUCTS = torch.cpu._is_avx512_bf16_supported()
_sdpa: Callable[..., Any] = AttentionInterface()["sdpa"]


def use_fp32_attention(model: nn.Module) -> None:
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            vars(module)[_MARK] = True


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> Any:
    tensors, dtype = [query, key, value, attention_mask], query.dtype
    if dtype.itemsize > 2 or not hasattr(module, _MARK) or not _is_slow(query, options):
        return _sdpa(module, *tensors, *args, **options)
    wide = [t.float() if getattr(t, "dtype", None) == dtype else t for t in tensors]
    output, weights = _sdpa(module, *wide, *args, **options)
    return output.to(dtype), weights


def _is_slow(query: Tensor, options: dict[str, Any]) -> bool:
    if not query.is_cpu or options.get("position_bias") is not None:
        return False
    return query.shape[2] == 1 or not _HAS_BF16_PRODUCTS


def register() -> None:
    """Under its usual name, since models branch on that. Unmarked ones pass through unchanged."""
    AttentionInterface.register("sdpa", _attend)
