"""A decoder's layer, assembled from `qmoe.layers` as its description says."""

from typing import Any

import torch
from torch import Tensor, nn

from qmoe import layers
from qmoe._runtime.checks import check_choice
from qmoe.cache import LayerCache
from qmoe.functional import add_scaled
from qmoe.layers import KeyChoice, Linear, RMSNorm, reset_submodules
from qmoe.models._config import AttentionConfig, DecoderConfig
from qmoe.models._layout import layer_config


class DecoderLayer(nn.Module):
    """A mixer and a feed-forward block, each after a norm and with a residual connection.

    Attributes:
        post_attention_layernorm: the norm before `mlp`; None if that has its own.
    """

    output_norms = output_scale = False  # for pickles that lack them

    def __init__(self, c: DecoderConfig, index: int) -> None:
        super().__init__()
        own = layer_config(c, index)
        check_choice("feed_forward", own.feed_forward, ("experts", "dense", "parallel"))
        self.residual_scale = c.residual_scale
        self.output_norms, self.output_scale = own.output_norms, own.output_scale
        self.input_layernorm = _norm(c)
        self.self_attn = _mixer(c, own.mixer, index)
        self.post_attention_layernorm = None if own.feed_forward == "parallel" else _norm(c)
        self.mlp = _feed_forward(c, own.feed_forward)
        if own.output_norms:
            self.mixer_output_norm, self.mlp_output_norm = _norm(c), _norm(c)
        if own.output_scale:
            self.layer_scalar = nn.Parameter(torch.ones(1), requires_grad=False)

    def reset_parameters(self) -> None:
        reset_submodules(self)
        if self.output_scale:
            nn.init.ones_(self.layer_scalar)

    def forward(
        self, x: Tensor, cache: LayerCache | None = None, choice: KeyChoice | None = None
    ) -> Tensor:
        shared = {} if choice is None else {"choice": choice}
        y = self.self_attn(self.input_layernorm(x), cache, **shared)
        y = self.mixer_output_norm(y) if self.output_norms else y
        x = add_scaled(x, y, self.residual_scale)
        del y  # or a long prompt would hold it throughout the next block
        norm = self.post_attention_layernorm
        y = self.mlp(x if norm is None else norm(x))
        y = self.mlp_output_norm(y) if self.output_norms else y
        x = add_scaled(x, y, self.residual_scale)
        # Without a dimension, the scalar's dtype cannot widen the stream's.
        return x * self.layer_scalar[0] if self.output_scale else x


class ParallelBlock(layers.MoEBlock):
    """Experts beside a dense network, which is its `shared_experts`. It takes the raw stream.

    Each of the two has a norm before and after it, and the router has one of its own.
    """

    shared_experts: nn.Module

    def __init__(
        self, c: DecoderConfig, router: nn.Module, experts: nn.Module, dense: nn.Module
    ) -> None:
        super().__init__(router, experts, dense)
        self.router_norm = _norm(c)
        self.experts_input_norm, self.experts_output_norm = _norm(c), _norm(c)
        self.shared_input_norm, self.shared_output_norm = _norm(c), _norm(c)

    def forward(self, x: Tensor, *, return_logits: bool = False) -> Any:
        unit = add_scaled(None, self.router_norm(x), x.shape[-1] ** -0.5)
        routed = self.router(unit, return_logits=True) if return_logits else self.router(unit)
        y = self.experts_output_norm(self.experts(self.experts_input_norm(x), *routed[:2]))
        dense = self.shared_output_norm(self.shared_experts(self.shared_input_norm(x)))
        y = add_scaled(y, dense, 1.0)
        return (y, routed[0], routed[2]) if return_logits else y


def _norm(c: DecoderConfig) -> RMSNorm:
    return RMSNorm(c.hidden_size, c.norm_eps)


def _mixer(c: DecoderConfig, mixer: object, index: int) -> nn.Module:
    if isinstance(mixer, AttentionConfig):
        return layers.RotaryAttention(
            c.hidden_size, c.num_heads, norm_eps=c.norm_eps, **vars(mixer)
        )
    if isinstance(mixer, layers.IndexerAttentionConfig):
        if index in c.shared_indexer_layers:
            return layers.SharedIndexerAttention(mixer)
        if index + 1 in c.shared_indexer_layers:
            return layers.LeadingIndexerAttention(mixer, scheme=None)
        return layers.QuantIndexerAttention(mixer, scheme=None)
    if isinstance(mixer, layers.LatentAttentionConfig):
        return layers.LatentAttention(mixer)
    raise TypeError(f"mixer: expected an AttentionConfig or a LatentAttentionConfig, got {mixer!r}")


def _feed_forward(c: DecoderConfig, kind: str) -> nn.Module:
    hidden, activation = c.hidden_size, c.activation
    if kind == "dense":
        return layers.SwiGLUMLP(hidden, c.dense_size, activation=activation)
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
        expert_scales=c.expert_scales,
    )
    sizes = c.num_experts, hidden, c.intermediate_size
    experts = layers.GroupedExperts(
        *sizes, bias=c.expert_bias, clamp=c.clamp, activation=activation
    )
    shared = (
        layers.SwiGLUMLP(hidden, c.shared_size, activation=activation) if c.shared_size else None
    )
    if kind == "experts":
        gate = Linear(hidden, 1, bias=False) if c.shared_gate else None
        return layers.MoEBlock(router, experts, shared, gate)
    if shared is None or c.shared_gate:
        raise ValueError("feed_forward: 'parallel' needs a shared_size, and takes no shared_gate")
    return ParallelBlock(c, router, experts, shared)
