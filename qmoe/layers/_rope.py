"""Rotary positions: their frequencies, and turning a part of each head in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.devices import constant_on


@dataclass(frozen=True, kw_only=True)
class YaRN:
    """RoPE stretched to `factor` times the trained length. The names are those of transformers."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        for name in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise ValueError(f"{name}: expected a positive number, got {value!r}")
        for name in ("mscale", "mscale_all_dim", "attention_factor"):
            value = getattr(self, name) or 0
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"{name}: expected a finite number, got {value!r}")
        if self.truncate not in (False, True):
            raise ValueError(f"truncate: expected true or false, got {self.truncate!r}")

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


def read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """``rope_theta`` and ``yarn``, as far as a model's config gives them, in either spelling."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    found = {"rope_theta": rope.get("rope_theta", config.get("rope_theta"))}
    if (share := rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))) not in (
        None,
        1,
    ):
        raise ValueError(f"partial_rotary_factor is {share!r}; only 1 is supported")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "yarn":
        given = {f.name: rope[f.name] for f in fields(YaRN) if rope.get(f.name) is not None}
        if trained := config.get("max_position_embeddings"):
            given.setdefault("original_max_position_embeddings", trained)
        if trained := config.get("original_max_position_embeddings"):  # it wins in transformers
            given["original_max_position_embeddings"] = trained
        if missing := {"factor", "original_max_position_embeddings"} - given.keys():
            raise ValueError(f"YaRN needs {' and '.join(sorted(missing))}")
        found["yarn"] = YaRN(**given)
    elif kind != "default":
        raise ValueError(f"expected a rope_type of 'default' or 'yarn', got {kind!r}")
    return {name: value for name, value in found.items() if value is not None}


class Rope:
    """Not a module, so no cast narrows its frequencies and the meta device does not erase them.

    Attributes:
        amplitude: what YaRN multiplies the turned channels by.
        score_gain: what DeepSeek's YaRN multiplies the attention scores by, besides.
    """

    def __init__(self, dim: int, theta: float, yarn: YaRN | None) -> None:
        pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
        periods = theta ** (2 * pairs / dim)
        self.frequencies, self.amplitude, self.score_gain = 1 / periods, 1.0, 1.0
        if yarn is None:
            return
        if not theta > 1:
            raise ValueError(f"rope_theta: expected a number above 1 with YaRN, got {theta}")

        # Pairs that turn often within the trained length stay as they are, and slow ones stretch.
        span = yarn.original_max_position_embeddings / (2 * math.pi)
        first, last = (
            dim / 2 * math.log(span / n, theta) for n in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        stretched = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        self.frequencies = self.frequencies.lerp(1 / (yarn.factor * periods), stretched)

        self.score_gain = yarn._gain(yarn.mscale_all_dim) ** 2
        if yarn.attention_factor is not None:
            self.amplitude = yarn.attention_factor
        elif yarn.mscale and yarn.mscale_all_dim:
            self.amplitude = yarn._gain(yarn.mscale) / yarn._gain(yarn.mscale_all_dim)
        else:
            self.amplitude = yarn._gain(1)

    def turns(self, positions: Tensor) -> Tensor:
        """``[B, S]`` -> cosines and sines ``[2, B, S, dim / 2]``."""
        angles = positions[..., None].float() * constant_on(positions.device, self.frequencies)
        return torch.stack([angles.cos(), angles.sin()]) * self.amplitude


def rotate(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """Turn ``[B, S, dim]`` or ``[B, S, heads, dim]``, pairing neighbours or else the two halves.

    The result is fp32 and always has the pairs in halves, which no dot product can tell.
    """
    cos, sin = (turns if x.ndim == 3 else turns[:, :, :, None]).unbind()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
