"""A decoder's layer, assembled from `qmoe.layers` as its description says."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import layers
from qmoe._runtime.checks import check_choice
from qmoe.cache import LayerCache
from qmoe.functional import add_scaled
from qmoe.layers import KeyChoice, Linear, RMSNorm, reset_submodules
from qmoe.models._config import (
    AttentionConfig,
    DecoderConfig,
    DeltaNetConfig,
    Mamba2Config,
    ShortConvConfig,
)
from qmoe.models._layout import layer_config

# Under which name a layer has a mixer that is not attention.
_MIXER_NAMES: dict[type, str] = {
    DeltaNetConfig: "linear_attn",
    Mamba2Config: "mamba",
    ShortConvConfig: "conv",
}


def at_positions(x: Tensor, positions: Tensor) -> Tensor:
    """``[B, S, H]`` and int64 ``[B]`` -> ``[B, 1, H]``."""
    return x.take_along_dim(positions[:, None, None], 1)


class DecoderLayer(nn.Module):
    """A mixer and a feed-forward block, each after a norm and with a residual connection.

    Attributes:
        mixer_name: of the child that is its mixer; None if it has none.
        input_layernorm: the norm before the mixer; None without one.
        post_attention_layernorm: the norm before `mlp`; None if that is None or has its own.
    """

    # For pickles that lack them.
    output_norms = output_scale = False
    mixer_name: str | None = "self_attn"

    def __init__(self, c: DecoderConfig, index: int) -> None:
        super().__init__()
        own = layer_config(c, index)
        kind = own.feed_forward
        check_choice("feed_forward", kind, ("experts", "dense", "parallel", None))
        self.residual_scale = c.residual_scale
        self.output_norms, self.output_scale = own.output_norms, own.output_scale
        self.mixer_name = _MIXER_NAMES.get(type(own.mixer), "self_attn") if own.mixer else None
        self.input_layernorm = _norm(c) if self.mixer_name else None
        if self.mixer_name:
            self.add_module(self.mixer_name, _mixer(c, own.mixer, index))
        self.post_attention_layernorm = None if kind in ("parallel", None) else _norm(c)
        self.mlp = _feed_forward(c, kind) if kind else None
        if own.output_norms and self.mixer_name:
            self.mixer_output_norm = _norm(c)
        if own.output_norms and kind:
            self.mlp_output_norm = _norm(c)
        if own.output_scale:
            self.layer_scalar = nn.Parameter(torch.ones(1), requires_grad=False)

    @property
    def mixer(self) -> nn.Module | None:
        return self._modules[self.mixer_name] if self.mixer_name else None

    def reset_parameters(self) -> None:
        reset_submodules(self)
        if self.output_scale:
            nn.init.ones_(self.layer_scalar)

    def forward(
        self, x: Tensor, cache: LayerCache | None = None, choice: KeyChoice | None = None
    ) -> Tensor:
        if (mixer := self.mixer) is not None:
            x = self._add_mixed(x, self._mix(mixer, x, cache, choice))
        return self._feed_forward(x)

    def _forward_at(
        self,
        positions: Tensor,
        x: Tensor,
        cache: LayerCache | None = None,
        choice: KeyChoice | None = None,
    ) -> Tensor:
        """`forward` at only one position of each row, ``[B, 1, H]``. The cache gets them all."""
        if (mixer := self.mixer) is None:
            return self._feed_forward(at_positions(x, positions))
        if type(mixer) is layers.RotaryAttention and cache is not None:
            y = self._mix(functools.partial(mixer._forward_at, positions=positions), x, cache, None)
        else:
            y = at_positions(self._mix(mixer, x, cache, choice), positions)
        return self._feed_forward(self._add_mixed(at_positions(x, positions), y))

    def _mix(
        self,
        mixer: Callable[..., Tensor],
        x: Tensor,
        cache: LayerCache | None,
        choice: KeyChoice | None,
    ) -> Tensor:
        norm, shared = self.input_layernorm, {} if choice is None else {"choice": choice}
        return mixer(x if norm is None else norm(x), cache, **shared)

    def _add_mixed(self, x: Tensor, y: Tensor) -> Tensor:
        y = self.mixer_output_norm(y) if self.output_norms else y
        return add_scaled(x, y, self.residual_scale)

    def _feed_forward(self, x: Tensor) -> Tensor:
        if (mlp := self.mlp) is not None:
            norm = self.post_attention_layernorm
            y = mlp(x if norm is None else norm(x))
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
    return RMSNorm(c.hidden_size, c.norm_eps, zero_centered=c.zero_centered_norms)


def _mixer(c: DecoderConfig, mixer: object, index: int) -> nn.Module:
    if isinstance(mixer, AttentionConfig):
        return layers.RotaryAttention(
            c.hidden_size,
            c.num_heads,
            norm_eps=c.norm_eps,
            zero_centered_norms=c.zero_centered_norms,
            **vars(mixer),
        )
    if isinstance(mixer, DeltaNetConfig):
        return layers.GatedDeltaNet(c.hidden_size, norm_eps=c.norm_eps, **vars(mixer))
    if isinstance(mixer, Mamba2Config):
        return layers.Mamba2(c.hidden_size, norm_eps=c.norm_eps, **vars(mixer))
    if isinstance(mixer, ShortConvConfig):
        return layers.ShortConv(c.hidden_size, **vars(mixer))
    if isinstance(mixer, layers.IndexerAttentionConfig):
        if index in c.shared_indexer_layers:
            return layers.SharedIndexerAttention(mixer)
        if index + 1 in c.shared_indexer_layers:
            return layers.LeadingIndexerAttention(mixer, scheme=None)
        return layers.QuantIndexerAttention(mixer, scheme=None)
    if isinstance(mixer, layers.LatentAttentionConfig):
        return layers.LatentAttention(mixer)
    raise TypeError(f"mixer: expected the config of one, such as an AttentionConfig, got {mixer!r}")


def _dense(c: DecoderConfig, size: int) -> nn.Module:
    if c.gated:
        return layers.SwiGLUMLP(c.hidden_size, size, activation=c.activation)
    return layers.MLP(c.hidden_size, size, activation=c.activation, bias=c.mlp_bias)


def _feed_forward(c: DecoderConfig, kind: str) -> nn.Module:
    hidden, latent = c.hidden_size, c.latent_size
    if kind == "dense":
        return _dense(c, c.dense_size)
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
        correction_bias=c.correction_bias,
        eps=c.router_eps,
    )
    sizes = c.num_experts, hidden if latent is None else latent, c.intermediate_size
    experts = layers.GroupedExperts(
        *sizes, bias=c.expert_bias, clamp=c.clamp, activation=c.activation, gated=c.gated
    )
    shared = _dense(c, c.shared_size) if c.shared_size else None
    if kind == "parallel":
        if shared is None or c.shared_gate or latent:
            raise ValueError(
                "feed_forward: 'parallel' needs a shared_size, and takes no shared_gate or "
                "latent_size"
            )
        return ParallelBlock(c, router, experts, shared)
    gate = Linear(hidden, 1, bias=False) if c.shared_gate else None
    if latent is None:
        return layers.MoEBlock(router, experts, shared, gate)
    down, up = Linear(hidden, latent, c.mlp_bias), Linear(latent, hidden, c.mlp_bias)
    return layers.LatentMoEBlock(router, experts, shared, gate, to_latent=down, from_latent=up)
