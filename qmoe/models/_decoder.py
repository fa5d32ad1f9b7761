"""An MoE transformer decoder, assembled from `qmoe.layers`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.functional._checks import check_positive, check_rank
from qmoe.functional._residual import add_scaled
from qmoe.functional._weights import Weight
from qmoe.layers import (
    GroupedExperts,
    KVCache,
    LayerCache,
    Linear,
    MoEBlock,
    QuantEmbedding,
    RMSNorm,
    RotaryAttention,
    TopKRouter,
)
from qmoe.models._replay import with_replay


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The shape of a `Decoder`.

    Attributes:
        intermediate_size: of one expert.
        attention_scale: multiplies the attention scores; None means ``head_dim ** -0.5``.
        embedding_scale: multiplies the embeddings.
        residual_scale: multiplies what each block adds to the residual stream.
        logits_divisor: divides the logits.
        model_type: the family, by its name in transformers. It decides how the model is saved.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_experts: int
    top_k: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    rope_theta: float = 10000.0
    norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logits_divisor: float = 1.0
    tie_embeddings: bool = False
    model_type: str = "granitemoe"


class DecoderLayer(nn.Module):
    def __init__(self, c: DecoderConfig) -> None:
        super().__init__()
        self.residual_scale = c.residual_scale
        self.input_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.self_attn = RotaryAttention(
            c.hidden_size,
            c.num_heads,
            c.num_kv_heads,
            c.head_dim,
            rope_theta=c.rope_theta,
            scale=c.attention_scale,
            bias=c.attention_bias,
        )
        self.post_attention_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp = MoEBlock(
            TopKRouter(c.hidden_size, c.num_experts, c.top_k),
            GroupedExperts(c.num_experts, c.hidden_size, c.intermediate_size),
        )

    def forward(self, x: Tensor, cache: LayerCache | None = None) -> Tensor:
        x = add_scaled(x, self.self_attn(self.input_layernorm(x), cache), self.residual_scale)
        return add_scaled(x, self.mlp(self.post_attention_layernorm(x)), self.residual_scale)


class Decoder(nn.Module):
    """Token ids to logits. It starts in float; `qmoe.load` and `qmoe.quantize` quantize it.

    Attributes:
        stop_tokens: where `qmoe.generate` ends a sequence, unless it is told otherwise.
        lm_head: None if the embedding serves as the head.
    """

    embed_tokens: nn.Embedding | QuantEmbedding

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        check_positive(vocab_size=config.vocab_size, num_layers=config.num_layers)
        self.config = config
        self.stop_tokens: tuple[int, ...] = ()
        self._side_files: dict[str, bytes] = {}  # config and tokenizer, for `qmoe.save` to pass on

        hidden, vocab = config.hidden_size, config.vocab_size
        # nn.Embedding's own normal_() would import the compiler stack on the meta device.
        table = torch.empty(vocab, hidden).uniform_(-(hidden**-0.5), hidden**-0.5)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_layers))
        self.norm = RMSNorm(hidden, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else Linear(hidden, vocab, bias=False)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and logits. Weight matrices may be stored in another."""
        return self.norm.weight.dtype

    def forward(
        self, input_ids: Tensor, cache: KVCache | None = None, *, last_only: bool = False
    ) -> Tensor:
        """``[B, S]`` -> logits ``[B, S, V]``, or ``[B, 1, V]`` with `last_only`."""
        check_rank("input_ids", input_ids, "B", "S")
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(f"cache: expected a KVCache, got {type(cache).__name__}")
        if cache is None or torch.compiler.is_compiling():
            return self._logits(input_ids, cache, last_only)
        with cache.atomic():
            return self._logits(input_ids, cache, last_only)

    def _logits(self, input_ids: Tensor, cache: KVCache | None, last_only: bool) -> Tensor:
        x = self._embed(input_ids) * self.config.embedding_scale
        x = (
            self._run_layers(x, None)
            if cache is None
            else with_replay(self._run_layers, self.layers, x, cache)
        )
        x = self.norm(x[:, -1:] if last_only else x)
        logits = functional.linear(x, self._table()) if self.lm_head is None else self.lm_head(x)
        return logits.div_(self.config.logits_divisor)

    def _table(self) -> Weight:
        embed = self.embed_tokens
        return embed.quant_weight if isinstance(embed, QuantEmbedding) else embed.weight

    def _embed(self, input_ids: Tensor) -> Tensor:
        """The module would round to its own dtype, so it is called only if a user changed it."""
        embed = self.embed_tokens
        hooked = embed._forward_hooks or embed._forward_pre_hooks or "forward" in vars(embed)
        if hooked or type(embed) not in (nn.Embedding, QuantEmbedding):
            return embed(input_ids).to(self.dtype)
        return functional.embedding(input_ids, self._table(), dtype=self.dtype)

    def _run_layers(self, x: Tensor, cache: KVCache | None) -> Tensor:
        for i, layer in enumerate(self.layers):
            x = layer(x, None if cache is None else cache[i])
        return x
