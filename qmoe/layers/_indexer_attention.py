"""DeepSeek-V3.2's attention: latent keys, of which an indexer picks a few for each query."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from qmoe._runtime.memory import Device
from qmoe.formats import Scheme
from qmoe.layers._base import copy_of
from qmoe.layers._indexer import LightningIndexer
from qmoe.layers._latent_attention import Context, LatentAttention, Lengths, check_config
from qmoe.layers._latent_config import IndexerAttentionConfig
from qmoe.layers._linear import Linear, LinearWeightQuant


class QuantIndexerAttention(LatentAttention):
    """Causal latent attention over the `index_topk` keys that a lightning indexer ranks highest.

    The parameters have the names of transformers' ``deepseek_v32``.

    Args:
        scheme: of the projections; None leaves them in float.
        index_format: how the indexer codes its queries and keys: "int8", "fp8", "hif8" or "float".
            By default it is float without a scheme, the same as fp8 or hif8 weights, or else int8.
    """

    config: IndexerAttentionConfig

    def __init__(
        self,
        config: IndexerAttentionConfig,
        scheme: str | Scheme | None = "w8a8",
        *,
        index_format: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_config(config, IndexerAttentionConfig)
        super().__init__(config, scheme, device=device, dtype=dtype)
        self.indexer = LightningIndexer(config, scheme, index_format, device, dtype)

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

    @torch.no_grad()
    def chosen_keys(self, x: Tensor, lengths: Lengths = None) -> Tensor:
        """The positions that ``forward(x)`` attends to: ``[B, S, index_topk]``, padded with -1."""
        context, q_latent = self._context(x, None, lengths), self.q_a_layernorm(self.q_a_proj(x))
        chosen = self._choose(x, q_latent, context)[0]
        return pad(chosen, (0, self.config.index_topk - chosen.shape[-1]), value=-1)

    def _index_keys(self, x: Tensor, cos_sin: Tensor) -> Sequence[Tensor]:
        return self.indexer.keys(x, cos_sin)

    def _choose(self, x: Tensor, q_latent: Tensor, context: Context) -> tuple[Tensor, int]:
        keys, scale = context.index_keys
        # The compiler makes these symbolic itself. torch 2.10's refuses `sym_max` of plain ints.
        top_k = min(self.config.index_topk, max(context.most_keys, 1))
        return self.indexer(x, q_latent, context.cos_sin, keys, scale, top_k, **context.layout), 1
