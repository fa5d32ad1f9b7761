"""DeepSeek-V3.2's attention: latent keys, of which an indexer picks a few for each query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats._memory import Device
from qmoe.formats._scheme import Scheme
from qmoe.functional._attention import NO_CACHE_GRADIENT
from qmoe.functional._checks import FLOATS, INDICES, check, check_rank
from qmoe.functional._refusal import without_gradient
from qmoe.functional._weights import as_stack, flatten
from qmoe.functional._window import window_product
from qmoe.layers._base import copy_of
from qmoe.layers._indexer import LightningIndexer
from qmoe.layers._indexer_config import IndexerAttentionConfig
from qmoe.layers._linear import Linear, LinearWeightQuant, make_linear
from qmoe.layers._norm import RMSNorm
from qmoe.layers._paged_cache import PagedLayerCache
from qmoe.layers._rope import Rope, rotate

Lengths = Tensor | Sequence[int] | None


class _Context(NamedTuple):
    """What the new tokens may attend to, themselves included."""

    latent: Tensor
    rope_key: Tensor
    index_key: Tensor
    index_scale: Tensor
    turns: Tensor
    layout: dict[str, Any]
    added: tuple[Tensor, Tensor] | None = None  # the cache's rows, and their new tokens


class QuantIndexerAttention(nn.Module):
    """Causal latent attention over the `index_topk` keys that a lightning indexer ranks highest.

    The parameters have the names of transformers' ``deepseek_v32``.

    Args:
        scheme: of the projections; None leaves them in float.
        index_format: how the indexer codes its queries and keys: "int8", "fp8", "hif8" or "float".
            By default it is float without a scheme, the same as fp8 or hif8 weights, or else int8.
    """

    def __init__(
        self,
        config: IndexerAttentionConfig,
        scheme: str | Scheme | None = "w8a8",
        *,
        index_format: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, IndexerAttentionConfig):
            raise TypeError(
                f"config: expected an IndexerAttentionConfig, got {type(config).__name__}; "
                "IndexerAttentionConfig.from_dict reads that of transformers"
            )
        self.config = c = config
        heads, hidden = c.num_attention_heads, c.hidden_size

        def projection(k: int, n: int, bias: bool = False) -> nn.Module:
            return make_linear(k, n, bias, scheme, device, dtype)

        self.q_a_proj = projection(hidden, c.q_lora_rank, c.attention_bias)
        self.q_a_layernorm = RMSNorm(c.q_lora_rank, device=device, dtype=dtype)
        self.q_b_proj = projection(c.q_lora_rank, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim))
        self.kv_a_proj_with_mqa = projection(
            hidden, c.kv_lora_rank + c.qk_rope_head_dim, c.attention_bias
        )
        self.kv_a_layernorm = RMSNorm(c.kv_lora_rank, device=device, dtype=dtype)
        self.kv_b_proj = projection(c.kv_lora_rank, heads * (c.qk_nope_head_dim + c.v_head_dim))
        self.o_proj = projection(heads * c.v_head_dim, hidden, c.attention_bias)
        self.indexer = LightningIndexer(c, scheme, index_format, device, dtype)
        self._rope = Rope(c.qk_rope_head_dim, c.rope_theta, c.yarn)
        self.scale = (c.qk_nope_head_dim + c.qk_rope_head_dim) ** -0.5 * self._rope.score_gain

    @classmethod
    def from_float(
        cls,
        config: IndexerAttentionConfig,
        source: nn.Module | Mapping[str, Tensor],
        scheme: str | Scheme | None = "w8a8",
        *,
        index_format: str | None = None,
    ) -> QuantIndexerAttention:
        """A copy of a float module with these parameter names, or of its state_dict."""
        state = source.state_dict() if isinstance(source, nn.Module) else source
        layer = cls(config, None, index_format=index_format, device="meta")
        layer.load_state_dict({name: copy_of(t) for name, t in state.items()}, assign=True)
        for name, part in list(layer.named_modules()):
            if scheme and isinstance(part, Linear) and part is not layer.indexer.weights_proj:
                layer.set_submodule(name, LinearWeightQuant.from_float(part, scheme))
        return layer

    def forward(
        self, x: Tensor, cache: PagedLayerCache | None = None, lengths: Lengths = None
    ) -> Tensor:
        """``[B, S, H]`` -> ``[B, S, H]``. With a cache, `x` continues the sequences in it.

        Args:
            lengths: ``[B]``, how many tokens of each row are real. The rest are padding, which is
                not cached and whose outputs mean nothing.
        """
        c, context = self.config, self._take_in(x, cache, lengths)
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        chosen = self.indexer(x, q_latent, context.turns, *context[2:4], **context.layout)

        # Keys and values stay latent: their projection moves to the queries and to the results.
        plain, turned = c.qk_nope_head_dim, c.qk_rope_head_dim
        q = self.q_b_proj(q_latent).unflatten(-1, (c.num_attention_heads, plain + turned))
        mixed = functional.sparse_attention(
            self._per_head(q[..., :plain], (0, plain), transposed=True),
            context.latent,
            context.latent,
            chosen,
            self.scale,
            query_rope=rotate(q[..., plain:], context.turns, interleaved=True),
            key_rope=context.rope_key,
            **context.layout,
        ).out
        values = self._per_head(mixed, (plain, c.v_head_dim), transposed=False)
        y = self.o_proj(values.flatten(2).to(x.dtype))
        if cache is None or context.added is None:
            return y
        cache._advance(*context.added)
        return without_gradient(y, NO_CACHE_GRADIENT, y)

    @torch.no_grad()
    def extend(self, x: Tensor, cache: PagedLayerCache, lengths: Lengths = None) -> None:
        """Add tokens to the cache as `forward` does, without computing their outputs."""
        if (added := self._take_in(x, cache, lengths).added) is None:
            raise TypeError("cache: expected cache[i], one layer of a PagedKVCache, got None")
        cache._advance(*added)

    @torch.no_grad()
    def chosen_keys(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """The positions that ``forward(x)`` attends to: ``[B, S, index_topk]``, padded with -1."""
        context, q_latent = self._take_in(x, None, lengths), self.q_a_layernorm(self.q_a_proj(x))
        return self.indexer(x, q_latent, context.turns, *context[2:4], **context.layout)

    def _take_in(self, x: Tensor, cache: PagedLayerCache | None, lengths: Lengths) -> _Context:
        c, (batch, length, _) = self.config, check_rank("x", x, "B", "S", "H")
        check("x", x, (batch, length, c.hidden_size), FLOATS, x.device)
        if lengths is None:
            counts = torch.full((batch,), length, device=x.device)
        else:
            counts = (
                lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device=x.device)
            )
            check("lengths", counts, (batch,), INDICES, x.device)
        positions = torch.arange(length, device=x.device).expand(batch, length)
        if isinstance(cache, PagedLayerCache):
            rows, starts = cache._rows_and_starts(batch, x.device)
            positions = positions + starts[:, None]
        elif cache is not None:
            raise TypeError(
                f"cache: expected cache[i], one layer of a PagedKVCache, got {type(cache).__name__}"
            )

        turns = self._rope.turns(positions)
        latent, rope_key = self.kv_a_proj_with_mqa(x).split(
            [c.kv_lora_rank, c.qk_rope_head_dim], -1
        )
        keys = self.kv_a_layernorm(latent), rotate(rope_key, turns, interleaved=True).to(x.dtype)
        index = self.indexer.keys(x, turns)
        if cache is None:
            return _Context(*keys, *index, turns, {"query_lengths": counts, "key_lengths": counts})
        stores, table = cache._write(rows, starts, counts, keys, index)
        layout = {"query_lengths": counts, "key_lengths": starts + counts, "block_table": table}
        return _Context(stores[0], stores[1], stores[2], stores[3], turns, layout, (rows, counts))

    def _per_head(self, x: Tensor, window: tuple[int, int], transposed: bool) -> Tensor:
        """``[B, S, heads, ...]`` times some of each head's rows of `kv_b_proj`, in fp32."""
        source = self.kv_b_proj
        if type(source) not in (Linear, nn.Linear, LinearWeightQuant) or source.bias is not None:
            raise TypeError(
                "kv_b_proj: expected a plain linear layer without bias, since only its weight is "
                f"used, got {type(source).__name__}"
            )
        weight = (
            source.quant_weight
            if isinstance(source, LinearWeightQuant)
            else source.get_parameter("weight")
        )
        batch, length, heads, width = x.shape
        by_head = x.permute(2, 0, 1, 3).reshape(heads * batch * length, width)
        ends = torch.arange(1, heads + 1, device=x.device) * (batch * length)
        stack, latent = as_stack(flatten(weight), heads), self.config.kv_lora_rank
        y = window_product(by_head, ends, stack, latent, window, transposed=transposed)
        return y.view(heads, batch, length, y.shape[1]).permute(1, 2, 0, 3)

    def extra_repr(self) -> str:
        return f"hidden_size={self.config.hidden_size}, num_heads={self.config.num_attention_heads}"
