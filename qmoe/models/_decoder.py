"""An MoE transformer decoder, assembled from `qmoe.layers`."""

from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional, layers
from qmoe._runtime.checks import check_positive, check_rank
from qmoe._runtime.modules import is_hooked
from qmoe.functional import Weight, add_scaled
from qmoe.layers import AnyLayerCache, KVCache, Linear, PagedKVCache, QuantEmbedding, RMSNorm
from qmoe.models._config import DecoderConfig

AnyCache = KVCache | PagedKVCache

_PLAIN = nn.Embedding, QuantEmbedding, RMSNorm, Linear, layers.LinearWeightQuant


def part_of(name: str) -> str:
    """The prefix of the layer that has this module or tensor, as in "layers.3.", or else ""."""
    return ".".join([*name.split(".")[:2], ""]) if name.startswith("layers.") else ""


def _is_plain(module: nn.Module) -> bool:
    """Whether it does just what qmoe built it to do."""
    return type(module) in _PLAIN and not is_hooked(module)


def _can_replay(module: nn.Module | None) -> bool:
    """Whether its kernel reads its parameters as they are, and no gradient is wanted."""
    if module is None:
        return True
    own = [p for p in module._parameters.values() if p is not None]
    trained = torch.is_grad_enabled() and any(p.requires_grad for p in own)
    in_place = "weight" in module._parameters and all(p.is_contiguous() for p in own)
    return _is_plain(module) and in_place and not trained


def _attention(c: DecoderConfig, index: int) -> nn.Module:
    if isinstance(c.latent_attention, layers.IndexerAttentionConfig):
        return layers.QuantIndexerAttention(c.latent_attention, scheme=None)
    if c.latent_attention:
        return layers.LatentAttention(c.latent_attention)
    return layers.RotaryAttention(
        c.hidden_size,
        c.num_heads,
        c.num_kv_heads,
        c.head_dim,
        rope_theta=c.rope_theta,
        yarn=c.yarn,
        scale=c.attention_scale,
        bias="qkv" if c.qkv_bias and not c.attention_bias else c.attention_bias,
        window=c.windows[index] if c.windows else None,
        sinks=c.sinks,
        qk_norm=c.qk_norm,
        norm_eps=c.norm_eps,
        clip_qkv=c.clip_qkv,
    )


def _feed_forward(c: DecoderConfig, index: int) -> nn.Module:
    hidden = c.hidden_size
    if index in c.dense_layers:
        return layers.SwiGLUMLP(hidden, c.dense_size)
    router = layers.TopKRouter(
        hidden,
        c.num_experts,
        c.top_k,
        renormalize=c.renormalize,
        bias=c.router_bias,
        scoring=c.scoring,
        num_groups=c.num_groups,
        top_groups=c.top_groups,
        scale=c.routed_scale,
    )
    sizes = c.num_experts, hidden, c.intermediate_size
    return layers.MoEBlock(
        router,
        layers.GroupedExperts(*sizes, bias=c.expert_bias, clamp=c.clamp),
        layers.SwiGLUMLP(hidden, c.shared_size) if c.shared_size else None,
        Linear(hidden, 1, bias=False) if c.shared_gate else None,
    )


class DecoderLayer(nn.Module):
    def __init__(self, c: DecoderConfig, index: int) -> None:
        super().__init__()
        self.residual_scale = c.residual_scale
        self.input_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.self_attn = _attention(c, index)
        self.post_attention_layernorm = RMSNorm(c.hidden_size, c.norm_eps)
        self.mlp = _feed_forward(c, index)

    def forward(self, x: Tensor, cache: AnyLayerCache | None = None) -> Tensor:
        x = add_scaled(x, self.self_attn(self.input_layernorm(x), cache), self.residual_scale)
        return add_scaled(x, self.mlp(self.post_attention_layernorm(x)), self.residual_scale)


class Decoder(nn.Module):
    """Token ids to logits. It starts in float; `qmoe.load` and `qmoe.quantize` quantize it.

    Attributes:
        stop_tokens: where `qmoe.generate` ends a sequence, unless it is told otherwise.
        lm_head: None if the embedding serves as the head.
        calibration: the `CalibrationReport`, if this very object was calibrated, or else None.
    """

    embed_tokens: nn.Embedding | QuantEmbedding

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        check_positive(vocab_size=config.vocab_size, num_layers=config.num_layers)
        if len(config.windows) not in (0, config.num_layers):
            raise ValueError(
                f"windows: expected none, or one for each of {config.num_layers} layers"
            )
        self.config = config
        self.stop_tokens: tuple[int, ...] = ()
        self.calibration: Any = None
        self._side_files: dict[str, bytes] = {}  # config and tokenizer, for `qmoe.save` to pass on

        hidden, vocab = config.hidden_size, config.vocab_size
        # nn.Embedding's own normal_() would import the compiler stack on the meta device.
        table = torch.empty(vocab, hidden).uniform_(-(hidden**-0.5), hidden**-0.5)
        self.embed_tokens = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(config.num_layers))
        self.norm = RMSNorm(hidden, config.norm_eps)
        self.lm_head = None if config.tie_embeddings else Linear(hidden, vocab, bias=False)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and logits. Weight matrices may be stored in another."""
        return self.norm.weight.dtype

    def forward(
        self, input_ids: Tensor, cache: AnyCache | None = None, *, last_only: bool = False
    ) -> Tensor:
        """``[B, S]`` -> logits ``[B, S, V]``, or ``[B, 1, V]`` with `last_only`.

        Args:
            cache: a `KVCache`. DeepSeek's attention can take a `PagedKVCache` instead.
        """
        check_rank("input_ids", input_ids, "B", "S")
        if cache is not None and not isinstance(cache, KVCache | PagedKVCache):
            raise TypeError(f"cache: expected a KVCache, got {type(cache).__name__}")
        if cache is None or torch.compiler.is_compiling():
            return self._logits(input_ids, cache, last_only)
        with cache.atomic():
            return self._logits(input_ids, cache, last_only)

    def _logits(self, input_ids: Tensor, cache: AnyCache | None, last_only: bool) -> Tensor:
        x = self._run_layers(self._embed(input_ids), cache)
        return self._head(x[:, -1:] if last_only else x).div_(self.config.logits_divisor)

    def _step(self, input_ids: Tensor, cache: KVCache) -> Tensor:
        return self._head(self._run_layers(self._embed(input_ids), cache))

    def _head(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return functional.linear(x, self._table()) if self.lm_head is None else self.lm_head(x)

    def _table(self) -> Weight:
        embed = self.embed_tokens
        return embed.quant_weight if isinstance(embed, QuantEmbedding) else embed.weight

    def _embed(self, input_ids: Tensor) -> Tensor:
        """The module would round to its own dtype, so it is called only if a user changed it."""
        scale = self.config.embedding_scale
        if not _is_plain(self.embed_tokens):
            return self.embed_tokens(input_ids).to(self.dtype) * scale
        x = functional.embedding(input_ids, self._table(), dtype=self.dtype)
        return x if scale == 1 else add_scaled(None, x, scale)  # a kernel, so it can be replayed

    def _run_layers(self, x: Tensor, cache: AnyCache | None) -> Tensor:
        for i, layer in enumerate(self.layers):
            x = layer(x, None if cache is None else cache[i])
        return x
