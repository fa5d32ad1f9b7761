"""Causal self-attention with grouped queries and rotary positions."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import check_choice, check_flag, check_positive, check_rank
from qmoe._runtime.devices import constant_on
from qmoe._runtime.memory import Device
from qmoe.cache import LayerCache, check_layer_cache
from qmoe.formats import Scheme
from qmoe.layers._linear import copy_projections, make_linear
from qmoe.layers._members import parameter, reset_submodules, submodule
from qmoe.layers._norm import RMSNorm
from qmoe.layers._rope import (
    LinearScaling,
    Llama3Scaling,
    ProportionalScaling,
    Rope,
    RopeScaling,
    YaRN,
)


class RotaryAttention(nn.Module):
    """Four projections around `functional.rotary_attention`, quantized if there is a scheme.

    Args:
        num_kv_heads: `num_heads` by default.
        head_dim: ``hidden_size // num_heads`` by default.
        scale: of the scores; ``head_dim ** -0.5`` by default.
        bias: whether all four projections have one, or "qkv" for all but the output's.
        window: a token sees only this many, itself included.
        sinks: whether each head has a learned score that joins its softmax, as in gpt-oss.
        qk_norm: an RMSNorm on queries and keys: over each "head" (Qwen3), or "all" heads (OLMoE).
        clip_qkv: a bound on the size of queries, keys and values.
        rotary_dim: RoPE rotates only this many of a head's first channels; 0 for no positions.
        rope_scaling: a `LinearScaling`, `Llama3Scaling` or `ProportionalScaling`. A `YaRN` may
            stand here too.
        v_norm: an RMSNorm without a weight on each head's values, as in Gemma 4.
        keys_as_values: `v_proj` is None, and the values are the result of `k_proj`, before the
            keys' norm and RoPE.
        output_gate: `q_proj` gives each head a gate after its query, whose sigmoid multiplies the
            head's result, as in Qwen3.5.
        zero_centered_norms: those of `qk_norm` multiply by ``1 + weight``.
    """

    q_proj: nn.Module = submodule()
    k_proj: nn.Module = submodule()
    v_proj: nn.Module | None = submodule()
    o_proj: nn.Module = submodule()
    sinks: nn.Parameter | None = parameter()
    rotary_dim: int | None = None
    rope_scaling: LinearScaling | Llama3Scaling | ProportionalScaling | None = None
    _v_norm_eps: float | None = None  # so that a subclass may have a `v_norm` of its own
    _output_gate = False

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        rope_theta: float = 10000.0,
        scale: float | None = None,
        bias: bool | Literal["qkv"] = False,
        yarn: YaRN | None = None,
        window: int | None = None,
        sinks: bool = False,
        qk_norm: str | None = None,
        norm_eps: float = 1e-6,
        clip_qkv: float | None = None,
        rotary_dim: int | None = None,
        rope_scaling: RopeScaling | None = None,
        v_norm: bool = False,
        keys_as_values: bool = False,
        output_gate: bool = False,
        zero_centered_norms: bool = False,
        scheme: str | Scheme | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(hidden_size=hidden_size, num_heads=num_heads)
        self.num_heads = num_heads
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.head_dim = hidden_size // num_heads if head_dim is None else head_dim
        if rope_scaling is not None and (yarn or not isinstance(rope_scaling, RopeScaling)):
            raise ValueError(
                "rope_scaling: expected a LinearScaling, Llama3Scaling, ProportionalScaling or "
                f"YaRN, and no yarn beside it, got {rope_scaling!r}"
            )
        if isinstance(rope_scaling, YaRN):
            yarn, rope_scaling = rope_scaling, None
        self.rope_theta, self.scale = rope_theta, scale
        self.yarn, self.rope_scaling = yarn, rope_scaling
        self.window, self.qk_norm, self.clip_qkv = window, qk_norm, clip_qkv
        check_choice("bias", bias, (False, True, "qkv"))
        check_choice("qk_norm", qk_norm, (None, "head", "all"))
        check_flag("v_norm", v_norm)
        check_flag("keys_as_values", keys_as_values)
        check_flag("output_gate", output_gate)
        check_positive(window=1 if window is None else window)
        check_positive(num_kv_heads=self.num_kv_heads, head_dim=self.head_dim)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads: expected a divisor of {num_heads}, got {num_kv_heads}")
        if self.head_dim % 2:
            raise ValueError(f"head_dim: expected an even size, for RoPE, got {self.head_dim}")
        if rotary_dim is not None and (
            type(rotary_dim) is not int or rotary_dim % 2 or not 0 <= rotary_dim <= self.head_dim
        ):
            raise ValueError(
                f"rotary_dim: expected an even int from 0 to {self.head_dim}, got {rotary_dim!r}"
            )
        self.rotary_dim = None if rotary_dim == self.head_dim else rotary_dim

        queries, keys = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self._output_gate, with_gates = output_gate, 2 * queries if output_gate else queries
        self.q_proj = make_linear(hidden_size, with_gates, bool(bias), scheme, device, dtype)
        self.k_proj = make_linear(hidden_size, keys, bool(bias), scheme, device, dtype)
        if keys_as_values:
            self.register_module("v_proj", None)
        else:
            self.v_proj = make_linear(hidden_size, keys, bool(bias), scheme, device, dtype)
        self.o_proj = make_linear(
            queries, hidden_size, bias not in (False, "qkv"), scheme, device, dtype
        )
        if qk_norm:
            sizes = (queries, keys) if qk_norm == "all" else (self.head_dim, self.head_dim)
            self.q_norm, self.k_norm = (
                RMSNorm(n, norm_eps, zero_centered=zero_centered_norms, device=device, dtype=dtype)
                for n in sizes
            )
        if v_norm:
            self._v_norm_eps = norm_eps
            # No buffer, so that the meta device does not erase it.
            self._ones = torch.ones(self.head_dim, dtype=torch.float32, device="cpu")
        zeros = torch.zeros(num_heads, device=device, dtype=dtype)
        self.register_parameter("sinks", nn.Parameter(zeros) if sinks else None)
        rotated = self.head_dim if rotary_dim is None else rotary_dim
        scaling = yarn or rope_scaling
        self._rope = Rope(rotated, rope_theta, scaling) if scaling and rotated else None

    def reset_parameters(self) -> None:
        """Initialize it anew, with its projections and norms."""
        reset_submodules(self)
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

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
        length = check_rank("x", x, "B", "S", "H")[1]
        (q, k, v, *gates), options = self._project(x), self._options(x.device)
        if cache is None:
            y = functional.rotary_attention(q, k, v, **options)
        else:
            check_layer_cache(cache)
            stores, table, starts, rolling = cache._reserve("rotary", (k, v), window=self.window)
            keys, values = stores
            y = functional.paged_rotary_attention(
                q, k, v, keys, values, table, starts, rolling, **options
            )
        y = self._output(y, gates)
        if cache is not None:
            cache._commit(length, length)
        return y

    def _forward_at(self, x: Tensor, cache: LayerCache, positions: Tensor) -> Tensor:
        """`forward` at only one position of each row, ``[B, 1, H]``. The cache gets them all."""
        at = torch.arange(len(x), device=x.device)[:, None], positions[:, None]
        (q, k, v, *gates), options = self._project(x, x[at]), self._options(x.device)
        (keys, values), table, starts, rolling = cache._reserve(
            "rotary", (k, v), window=self.window
        )
        attend = functional.paged_rotary_attention
        # With a window of one token, this does little but write to the cache.
        only_writing: dict[str, Any] = options | {"window": 1, "sinks": None}
        attend(k, k, v, keys, values, table, starts, rolling, **only_writing)
        y = attend(q, k[at], v[at], keys, values, table, starts + positions, rolling, **options)
        y = self._output(y, gates)
        cache._commit(x.shape[1], x.shape[1])
        return y

    def _output(self, y: Tensor, gates: list[Tensor]) -> Tensor:
        return self.o_proj((functional.gate(y, gates[0], "sigmoid") if gates else y).flatten(2))

    def _project(self, x: Tensor, asking: Tensor | None = None) -> list[Tensor]:
        """Queries, keys, values and any gates, each ``[B, S, heads, D]``.

        Args:
            asking: the input of the queries and gates, if that is not `x`.
        """
        q, k, v_proj = self.q_proj(x if asking is None else asking), self.k_proj(x), self.v_proj
        v = k if v_proj is None else v_proj(x)
        gates = []
        if self._output_gate:
            q, *gates = q.unflatten(-1, (self.num_heads, 2, self.head_dim)).unbind(-2)
            q = q.flatten(2) if self.qk_norm == "all" else q
        if self.qk_norm == "all":
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = [
            t.view(*t.shape[:2], t.shape[2] // self.head_dim, self.head_dim) if t.ndim == 3 else t
            for t in (q, k, v)
        ]
        if self.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        if self._v_norm_eps is not None:
            v = functional.rms_norm(v, constant_on(v.device, self._ones), self._v_norm_eps)
        bound = self.clip_qkv
        return [t if bound is None else t.clamp(-bound, bound) for t in (q, k, v)] + gates

    def _options(self, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {
            "rope_theta": self.rope_theta,
            "scale": self.scale,
            "window": self.window,
            "sinks": self.sinks,
            "rotary_dim": self.rotary_dim,
        }
        if (rope := self._rope) is None:
            return options
        options["frequencies"] = constant_on(device, rope.frequencies)
        if self.rotary_dim is not None:
            return options | {"amplitude": rope.amplitude}
        # Whole queries and keys would both grow by the amplitude.
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        return options | {"scale": scale * rope.amplitude**2}

    def extra_repr(self) -> str:
        return (
            f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}, "
            f"head_dim={self.head_dim}, rope_theta={self.rope_theta}"
            + ("" if self.rotary_dim is None else f", rotary_dim={self.rotary_dim}")
            + ("" if self.window is None else f", window={self.window}")
            + ("" if self._v_norm_eps is None else ", v_norm=True")
            + ", output_gate=True" * self._output_gate
        )
