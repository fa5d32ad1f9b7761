"""Rotary positions in plain PyTorch, for layers that turn only a part of each head."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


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

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


class Rope:
    """Not a module, so no cast narrows its frequencies and the meta device does not erase them.

    Attributes:
        score_gain: what YaRN multiplies the attention scores by.
    """

    def __init__(self, dim: int, theta: float, yarn: YaRN | None) -> None:
        pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
        periods = theta ** (2 * pairs / dim)
        self._frequencies, self._amplitude, self.score_gain = 1 / periods, 1.0, 1.0
        if yarn is None:
            return

        # Pairs that turn often within the trained length stay as they are, and slow ones stretch.
        span = yarn.original_max_position_embeddings / (2 * math.pi)
        first, last = (
            dim / 2 * math.log(span / n, theta) for n in (yarn.beta_fast, yarn.beta_slow)
        )
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dim - 1)
        stretched = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        self._frequencies = self._frequencies.lerp(1 / (yarn.factor * periods), stretched)

        self.score_gain = yarn._gain(yarn.mscale_all_dim) ** 2
        if yarn.attention_factor is not None:
            self._amplitude = yarn.attention_factor
        elif yarn.mscale and yarn.mscale_all_dim:
            self._amplitude = yarn._gain(yarn.mscale) / yarn._gain(yarn.mscale_all_dim)
        else:
            self._amplitude = yarn._gain(1)

    def turns(self, positions: Tensor) -> Tensor:
        """``[B, S]`` -> cosines and sines ``[2, B, S, dim / 2]``."""
        angles = positions[..., None].float() * self._frequencies.to(positions.device)
        return torch.stack([angles.cos(), angles.sin()]) * self._amplitude


def rotate(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """Turn ``[B, S, dim]`` or ``[B, S, heads, dim]``, pairing neighbours or else the two halves.

    The result is fp32 and always has the pairs in halves, which no dot product can tell.
    """
    cos, sin = (turns if x.ndim == 3 else turns[:, :, :, None]).unbind()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
