"""The small, quantized attention that decides which keys the real one looks at."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from qmoe import functional
from qmoe._runtime.checks import check_choice
from qmoe._runtime.devices import constant_on
from qmoe._runtime.memory import Device
from qmoe._runtime.modules import is_hooked
from qmoe.formats import FP8_MAX, HIFLOAT8_FINEST, Scheme, encode_hifloat8
from qmoe.layers._latent_config import IndexerAttentionConfig
from qmoe.layers._linear import Linear, make_linear
from qmoe.layers._members import reset_submodules
from qmoe.layers._rope import rotate


def _hadamard(size: int) -> Tensor:
    """An orthogonal matrix that spreads outliers. It is block diagonal unless `size` is 2^n."""
    matrix, pair = torch.ones(1, 1, device="cpu"), torch.tensor([[1.0, 1], [1, -1]], device="cpu")
    while size % (2 * len(matrix)) == 0:
        matrix = torch.kron(matrix, pair)
    return torch.block_diag(*[matrix.float() / len(matrix) ** 0.5] * (size // len(matrix)))


class LightningIndexer(nn.Module):
    """The ``indexer`` of a `QuantIndexerAttention`. No gradient flows through it."""

    def __init__(
        self,
        config: IndexerAttentionConfig,
        scheme: str | Scheme | None,
        index_format: str | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_choice("index_format", index_format, (None, "float", "int8", "fp8", "hif8"))
        self.config, self._format = config, index_format
        hidden, heads, dim = config.hidden_size, config.index_n_heads, config.index_head_dim
        self.wq_b = make_linear(config.q_lora_rank, heads * dim, False, scheme, device, dtype)
        self.wk = make_linear(hidden, dim, False, scheme, device, dtype)
        self.k_norm = nn.LayerNorm(dim, eps=1e-6, device=device, dtype=dtype)
        self.weights_proj = Linear(hidden, heads, False, device, dtype)  # like a router, in float
        self._hadamard = _hadamard(dim)

    def reset_parameters(self) -> None:
        reset_submodules(self)

    @property
    def index_format(self) -> str:
        """How queries and keys are coded. Unless it was given, it follows the key projection."""
        scheme = getattr(self.wk, "scheme", None)
        if self._format or scheme is None:
            return self._format or "float"
        return scheme.weights if scheme.weights in ("fp8", "hif8") else "int8"

    def _encode(self, vectors: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE on the first channels, then codes and a scale for each vector."""
        c, coding = self.config, self.index_format
        rotated = rotate(vectors[..., : c.qk_rope_head_dim], cos_sin, c.index_rope_interleaved)
        vectors = torch.cat([rotated, vectors[..., c.qk_rope_head_dim :].float()], -1)
        if coding == "float":
            return vectors, vectors.new_ones(vectors.shape[:-1])
        vectors = functional.linear(vectors, constant_on(vectors.device, self._hadamard))
        if coding == "int8":
            return functional.quantize_activations(vectors)
        scale = vectors.abs().amax(-1).clamp(min=1e-4) / (
            FP8_MAX if coding == "fp8" else HIFLOAT8_FINEST
        )
        vectors = vectors / scale[..., None]
        return vectors.to(torch.float8_e4m3fn) if coding == "fp8" else encode_hifloat8(
            vectors
        ), scale

    @torch.no_grad()
    def keys(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor]:
        """``[B, S, H]`` -> codes ``[B, S, D]`` and scales ``[B, S]``."""
        norm, k = self.k_norm, self.wk(x)
        if norm.weight.dtype == torch.float32 or type(norm) is not nn.LayerNorm or is_hooked(norm):
            return self._encode(norm(k.to(norm.weight.dtype)), cos_sin)
        weight, bias = norm.weight.float(), norm.bias.float()  # the module would round to 16 bits
        return self._encode(layer_norm(k.float(), weight.shape, weight, bias, norm.eps), cos_sin)

    @torch.no_grad()
    def forward(
        self,
        x: Tensor,
        q_latent: Tensor,
        cos_sin: Tensor,
        keys: Tensor,
        key_scale: Tensor,
        top_k: int,
        **layout: Any,
    ) -> Tensor:
        """The positions that each token should attend to, ``[B, S, top_k]``."""
        c = self.config
        query, scale = self._encode(
            self.wq_b(q_latent).unflatten(-1, (c.index_n_heads, c.index_head_dim)), cos_sin
        )
        # DeepSeek also divides the weights by a constant, which cannot change the ranking.
        return functional.lightning_indexer(
            query,
            keys,
            self.weights_proj(x),
            top_k,
            query_scale=scale,
            key_scale=key_scale,
            **layout,
        )

    def extra_repr(self) -> str:
        return f"top_k={self.config.index_topk}, index_format={self.index_format!r}"
