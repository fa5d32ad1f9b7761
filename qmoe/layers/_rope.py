"""Rotary positions: their frequencies, and rotating a part of each head in plain PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from qmoe._runtime.devices import constant_on


def _check_positive(scaling: object, *names: str) -> None:
    for name in names:
        value = getattr(scaling, name)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{name}: expected a positive number, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class LinearScaling:
    """RoPE whose positions are divided by `factor`: transformers' ``rope_type="linear"``."""

    factor: float

    def __post_init__(self) -> None:
        _check_positive(self, "factor")

    def _stretch(self, frequencies: Tensor) -> Tensor:
        return frequencies / self.factor


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """RoPE whose slow pairs are stretched by `factor`: transformers' ``rope_type="llama3"``.

    Attributes:
        low_freq_factor, high_freq_factor: a pair is slow if it makes fewer turns than the first
            within the trained length, and unchanged if it makes more than the second.
    """

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        _check_positive(self, *(f.name for f in fields(self)))
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor: expected more than low_freq_factor = {self.low_freq_factor}, "
                f"got {self.high_freq_factor}"
            )

    def _stretch(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return (frequencies / self.factor).lerp(frequencies, kept.clamp(0, 1))


@dataclass(frozen=True, kw_only=True)
class ProportionalScaling:
    """RoPE whose slow pairs stand still: transformers' ``rope_type="proportional"``.

    Unlike with a `rotary_dim`, the pairs and their frequencies are those of the whole head.

    Attributes:
        partial_rotary_factor: the share of the pairs that rotate.
        factor: divides the positions.
    """

    partial_rotary_factor: float = 1.0
    factor: float = 1.0

    def __post_init__(self) -> None:
        _check_positive(self, "partial_rotary_factor", "factor")
        if (share := self.partial_rotary_factor) > 1:
            raise ValueError(f"partial_rotary_factor: expected at most 1, got {share!r}")

    def _stretch(self, frequencies: Tensor) -> Tensor:
        stretched = frequencies / self.factor
        stretched[int(self.partial_rotary_factor * len(frequencies)) :] = 0
        return stretched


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
        _check_positive(
            self, "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"
        )
        for name in ("mscale", "mscale_all_dim", "attention_factor"):
            value = getattr(self, name) or 0
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"{name}: expected a finite number, got {value!r}")
        if self.truncate not in (False, True):
            raise ValueError(f"truncate: expected true or false, got {self.truncate!r}")

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))


RopeScaling = LinearScaling | Llama3Scaling | ProportionalScaling | YaRN


class Rope:
    """Not a module, so no cast narrows its frequencies and the meta device does not erase them.

    Attributes:
        amplitude: what YaRN multiplies the rotated channels by.
        score_gain: what DeepSeek's YaRN multiplies the attention scores by, besides.
    """

    def __init__(self, dim: int, theta: float, scaling: RopeScaling | None) -> None:
        pairs = torch.arange(dim // 2, dtype=torch.float32, device="cpu")
        periods = theta ** (2 * pairs / dim)
        self.frequencies, self.amplitude, self.score_gain = 1 / periods, 1.0, 1.0
        if isinstance(scaling, LinearScaling | Llama3Scaling | ProportionalScaling):
            self.frequencies = scaling._stretch(self.frequencies)
        if not isinstance(yarn := scaling, YaRN):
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

    def cos_sin(self, positions: Tensor) -> Tensor:
        """``[B, S]`` -> cosines and sines ``[2, B, S, dim / 2]``."""
        angles = positions[..., None].float() * constant_on(positions.device, self.frequencies)
        return torch.stack([angles.cos(), angles.sin()]) * self.amplitude


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate ``[B, S, dim]`` or ``[B, S, heads, dim]``, pairing neighbours or else the two halves.

    The result is fp32 and always has the pairs in halves, which no dot product can tell.
    """
    cos, sin = (cos_sin if x.ndim == 3 else cos_sin[:, :, :, None]).unbind()
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
