"""Choosing the next token from logits."""

import math

import torch
from torch import Tensor

from qmoe._runtime.checks import check_positive


class Sampler:
    """Greedy, or temperature, then top-k, then top-p. `generate` documents the options."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature: expected 0 (greedy) or more, got {temperature}")
        if top_k is not None:
            check_positive(top_k=top_k)
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p: expected a number in (0, 1], got {top_p}")
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __call__(self, logits: Tensor) -> list[int]:
        """``[B, V]`` -> a token for each row."""
        peak, best = logits.max(-1, keepdim=True)
        if not all(math.isfinite(value) for [value] in peak.tolist()):
            raise RuntimeError(
                "the model's logits hold NaN or infinity: a weight is damaged, "
                "or 16-bit activations overflowed"
                + ("" if logits.is_cpu else ", or a token id is not in the vocabulary")
            )
        if self.temperature == 0:
            return best[:, 0].tolist()

        scores, tokens = ((logits.double() - peak) / self.temperature).cpu(), None
        if self.top_k is not None or self.top_p is not None:
            scores, tokens = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        odds = scores.softmax(-1)
        if self.top_p is not None:
            odds = odds.masked_fill(odds.cumsum(-1) - odds >= self.top_p, 0)
        choice = torch.multinomial(odds, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(-1, choice))[:, 0].tolist()
