"""Causal self-attention with grouped queries and rotary positions."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.formats._scheme import Scheme
from qmoe.functional._checks import check_positive, check_rank
from qmoe.layers._cache import LayerCache
from qmoe.layers._linear import copy_projections, make_linear


class RotaryAttention(nn.Module):
    """Four projections around `functional.rotary_attention`, quantized if there is a scheme.

    Args:
        num_kv_heads: `num_heads` by default.
        head_dim: ``hidden_size // num_heads`` by default.
        scale: of the scores; ``head_dim ** -0.5`` by default.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        rope_theta: float = 10000.0,
        scale: float | None = None,
        bias: bool = False,
        scheme: str | Scheme | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size, num_heads=num_heads)
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.head_dim = hidden_size // num_heads if head_dim is None else head_dim
        self.rope_theta, self.scale = rope_theta, scale
        check_positive(num_kv_heads=self.num_kv_heads, head_dim=self.head_dim)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads: expected a divisor of {num_heads}, got {num_kv_heads}")
        if self.head_dim % 2:
            raise ValueError(f"head_dim: expected an even size, for RoPE, got {self.head_dim}")

        queries, keys = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = make_linear(hidden_size, queries, bias, scheme, device, dtype)
        self.k_proj = make_linear(hidden_size, keys, bias, scheme, device, dtype)
        self.v_proj = make_linear(hidden_size, keys, bias, scheme, device, dtype)
        self.o_proj = make_linear(queries, hidden_size, bias, scheme, device, dtype)

    @classmethod
    def from_float(
        cls,
        q: nn.Linear,
        k: nn.Linear,
        v: nn.Linear,
        o: nn.Linear,
        num_heads: int,
        *,
        rope_theta: float = 10000.0,
        scale: float | None = None,
        scheme: str | Scheme | None = None,
    ) -> RotaryAttention:
        """Copies of four projections, quantized if there is a scheme."""
        check_positive(num_heads=num_heads)
        dim = max(q.out_features // num_heads, 1)
        sizes = q.in_features, num_heads, k.out_features // dim, dim
        layer = cls(*sizes, rope_theta=rope_theta, scale=scale, device="meta")
        copy_projections(layer, {"q_proj": q, "k_proj": k, "v_proj": v, "o_proj": o}, scheme)
        return layer

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        """``[B, S, H]`` -> ``[B, S, H]``. With a cache, `x` continues the sequences in it."""
        batch, length, _ = check_rank("x", x, "B", "S", "H")
        q = self.q_proj(x).view(batch, length, self.num_heads, self.head_dim)
        k = self.k_proj(x).view(batch, length, self.num_kv_heads, self.head_dim)
        v = self.v_proj(x).view(batch, length, self.num_kv_heads, self.head_dim)
        if cache is None:
            y = functional.rotary_attention(q, k, v, rope_theta=self.rope_theta, scale=self.scale)
        elif isinstance(cache, LayerCache):
            y = functional.cached_rotary_attention(
                q, k, v, *cache._reserve(k), rope_theta=self.rope_theta, scale=self.scale
            )
            cache._advance(length)
        else:
            raise TypeError(
                f"cache: expected cache[i], one layer of a KVCache, got {type(cache).__name__}"
            )
        return self.o_proj(y.flatten(2))

    def extra_repr(self) -> str:
        return (
            f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, "
            f"head_dim={self.head_dim}, rope_theta={self.rope_theta}"
        )
