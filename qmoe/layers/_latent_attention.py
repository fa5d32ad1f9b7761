"""DeepSeek-V3's attention, whose cache holds one small latent for all heads."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, INDICES, check, check_rank
from qmoe._runtime.memory import Device
from qmoe._runtime.modules import is_hooked
from qmoe.cache import LayerCache, check_layer_cache
from qmoe.formats import Scheme
from qmoe.functional import (
    NO_CACHE_GRADIENT,
    as_stack,
    sliced_linear,
    split_map,
    without_gradient,
)
from qmoe.layers._latent_config import LatentAttentionConfig
from qmoe.layers._linear import Linear, LinearWeightQuant, make_linear
from qmoe.layers._members import reset_submodules
from qmoe.layers._norm import RMSNorm
from qmoe.layers._rope import Rope, rotate

Lengths = Tensor | Sequence[int] | None

_ALL_KEYS = 1 << 31  # as a run of keys that one index stands for


class Context(NamedTuple):
    """What the new tokens may attend to, themselves included."""

    latent: Tensor
    rope_key: Tensor
    index_keys: Sequence[Tensor]  # an indexer's, and their scales
    cos_sin: Tensor
    layout: dict[str, Any]
    most_keys: int  # that a query could see
    added: int | list[int] | Tensor = 0  # real tokens in each row, for the cache to count


class LatentAttention(nn.Module):
    """Causal multi-head latent attention, with the names of transformers' ``deepseek_v3``.

    Args:
        scheme: of the projections; None leaves them in float.
    """

    def __init__(
        self,
        config: LatentAttentionConfig,
        scheme: str | Scheme | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_config(config, LatentAttentionConfig)
        self.config = c = config
        heads, hidden = c.num_attention_heads, c.hidden_size

        def projection(k: int, n: int, bias: bool = False) -> nn.Module:
            return make_linear(k, n, bias, scheme, device, dtype)

        queries = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        if c.q_lora_rank is None:
            self.q_proj = projection(hidden, queries)
        else:
            self.q_a_proj = projection(hidden, c.q_lora_rank, c.attention_bias)
            self.q_a_layernorm = RMSNorm(c.q_lora_rank, device=device, dtype=dtype)
            self.q_b_proj = projection(c.q_lora_rank, queries)
        self.kv_a_proj_with_mqa = projection(
            hidden, c.kv_lora_rank + c.qk_rope_head_dim, c.attention_bias
        )
        self.kv_a_layernorm = RMSNorm(c.kv_lora_rank, device=device, dtype=dtype)
        self.kv_b_proj = projection(c.kv_lora_rank, heads * (c.qk_nope_head_dim + c.v_head_dim))
        self.o_proj = projection(heads * c.v_head_dim, hidden, c.attention_bias)
        self._rope = Rope(c.qk_rope_head_dim, c.rope_theta, c.yarn)
        self.scale = (c.qk_nope_head_dim + c.qk_rope_head_dim) ** -0.5 * self._rope.score_gain

    def reset_parameters(self) -> None:
        """Initialize its projections and norms anew."""
        reset_submodules(self)

    def forward(
        self, x: Tensor, cache: LayerCache | None = None, lengths: Lengths = None
    ) -> Tensor:
        """``[B, S, H]`` -> ``[B, S, H]``. With a cache, `x` continues the sequences in it.

        Args:
            lengths: ``[B]``, how many tokens of each row are real. The rest are padding, which is
                not cached and whose outputs mean nothing.
        """
        return self._attend(x, cache, lengths, self._choose)

    def _attend(
        self,
        x: Tensor,
        cache: LayerCache | None,
        lengths: Lengths,
        choose: Callable[[Tensor, Tensor, Context], tuple[Tensor, int]],
    ) -> Tensor:
        c, context = self.config, self._context(x, cache, lengths)
        direct = c.q_lora_rank is None
        q_latent = x if direct else self.q_a_layernorm(self.q_a_proj(x))
        chosen, keys_per_index = choose(x, q_latent, context)

        # Keys and values stay latent: their projection moves to the queries and to the results.
        plain, rotated = c.qk_nope_head_dim, c.qk_rope_head_dim
        q = self.q_proj(x) if direct else self.q_b_proj(q_latent)
        q = q.unflatten(-1, (c.num_attention_heads, plain + rotated))
        mixed = functional.sparse_attention(
            self._per_head(q[..., :plain], (0, plain), transposed=True),
            context.latent,
            context.latent,
            chosen,
            self.scale,
            query_rope=rotate(q[..., plain:], context.cos_sin, c.rope_interleave),
            key_rope=context.rope_key,
            keys_per_index=keys_per_index,
            **context.layout,
        ).out
        values = self._per_head(mixed, (plain, c.v_head_dim), transposed=False)
        y = self.o_proj(values.flatten(2).to(x.dtype))
        if cache is None:
            return y
        cache._commit(context.added, x.shape[1])
        return without_gradient(y, NO_CACHE_GRADIENT, y)

    @torch.no_grad()
    def extend(self, x: Tensor, cache: LayerCache, lengths: Lengths = None) -> None:
        """Add tokens to the cache as `forward` does, without computing their outputs."""
        check_layer_cache(cache)
        cache._commit(self._context(x, cache, lengths).added, x.shape[1])

    def _index_keys(self, x: Tensor, cos_sin: Tensor) -> Sequence[Tensor]:
        return ()

    def _choose(self, x: Tensor, q_latent: Tensor, context: Context) -> tuple[Tensor, int]:
        """The indices of the keys to attend to, and how many keys each stands for."""
        first = context.layout["key_lengths"].clamp(max=1) - 1  # -1 for an empty sequence
        return first[:, None, None].expand(*x.shape[:2], 1), _ALL_KEYS

    def _context(self, x: Tensor, cache: LayerCache | None, lengths: Lengths) -> Context:
        c, (batch, length, _) = self.config, check_rank("x", x, "B", "S", "H")
        check("x", x, (batch, length, c.hidden_size), FLOATS, x.device)
        added: int | list[int] | Tensor = length
        if cache is None:
            positions = torch.arange(length, device=x.device).expand(batch, length)
            if lengths is not None:
                added = lengths if isinstance(lengths, Tensor) else list(lengths)
        else:
            check_layer_cache(cache)
            if lengths is not None:
                added = cache._lengths_given(lengths, x)
            positions = cache.positions(x)
        if isinstance(added, int):
            counts = torch.full((batch,), length, device=x.device)
        else:
            counts = added if isinstance(added, Tensor) else torch.tensor(added, device=x.device)
            check("lengths", counts, (batch,), INDICES, x.device)

        cos_sin = self._rope.cos_sin(positions)
        latent, rope_key = self.kv_a_proj_with_mqa(x).split(
            [c.kv_lora_rank, c.qk_rope_head_dim], -1
        )
        keys = self.kv_a_layernorm(latent), rotate(rope_key, cos_sin, c.rope_interleave).to(x.dtype)
        index = self._index_keys(x, cos_sin)
        if cache is None:
            layout = {"query_lengths": counts, "key_lengths": counts}
            return Context(*keys, index, cos_sin, layout, length)
        stores, table, starts, _ = cache._reserve("latent", keys, index, added=added)
        functional.write_paged(stores, [*keys, *index], table, starts, counts)
        layout = {"query_lengths": counts, "key_lengths": starts + counts, "block_table": table}
        most = cache._span(length, None, table.shape[1] * stores[0].shape[1]) if index else 0
        return Context(stores[0], stores[1], stores[2:], cos_sin, layout, most, added)

    def _per_head(self, x: Tensor, rows: tuple[int, int], transposed: bool) -> Tensor:
        """``[B, S, heads, ...]`` times some of each head's rows of `kv_b_proj`, in fp32."""
        source = self.kv_b_proj
        if type(source) not in (Linear, nn.Linear, LinearWeightQuant) or source.bias is not None:
            raise TypeError(
                "kv_b_proj: expected a plain linear layer without bias, since only its weight is "
                f"used, got {type(source).__name__}"
            )
        if is_hooked(source) and not torch.compiler.is_compiling():
            warnings.warn(
                "kv_b_proj: its hooks do not run, since only its weight is used", stacklevel=2
            )
        weight = (
            source.quant_weight
            if isinstance(source, LinearWeightQuant)
            else source.get_parameter("weight")
        )
        weight, (order, *_) = split_map(weight)  # no scheme rounds the latents
        if order is not None and not transposed:
            x = x[..., order[0]]
        batch, length, heads, width = x.shape
        by_head = x.permute(2, 0, 1, 3).reshape(heads * batch * length, width)
        ends = torch.arange(1, heads + 1, device=x.device) * (batch * length)
        y = sliced_linear(by_head, as_stack(weight, heads), ends, rows, transposed=transposed)
        if order is not None and transposed:
            y = y[:, order[0].argsort()]
        return y.view(heads, batch, length, y.shape[1]).permute(1, 2, 0, 3)

    def extra_repr(self) -> str:
        return f"hidden_size={self.config.hidden_size}, num_heads={self.config.num_attention_heads}"


def check_config(config: object, kind: type) -> None:
    if not isinstance(config, kind):
        raise TypeError(
            f"config: expected qmoe's {kind.__name__}, got {type(config).__name__}; "
            f"{kind.__name__}.from_dict reads that of transformers"
        )
