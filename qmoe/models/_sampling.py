"""Choosing the next token from logits."""

import math

import torch
from torch import Tensor

from qmoe.models._arguments import as_int


def check_logits(peaks: Tensor) -> None:
    """`peaks` is the largest logit of each row, which is NaN if any is."""
    if not all(map(math.isfinite, peaks.tolist())):
        raise RuntimeError(
            "the model's logits hold NaN or infinity: a weight is damaged, "
            "or 16-bit activations overflowed"
            + ("" if peaks.is_cpu else ", or a token id is not in the vocabulary")
        )


class Sampler:
    """Greedy, or temperature, top-k, top-p and min-p in that order, as `generate` documents."""

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None and min_p is None else 1.0
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature: expected 0 (greedy) or more, got {temperature}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p: expected a number in (0, 1], got {top_p}")
        if min_p is not None and not 0 <= min_p <= 1:
            raise ValueError(f"min_p: expected a number in [0, 1], got {min_p}")
        self.temperature, self.top_p, self.min_p = temperature, top_p, min_p
        self.top_k = None if top_k is None else as_int("top_k", top_k, 1)
        self.generator = None
        if seed is not None:
            self.generator = torch.Generator().manual_seed(as_int("seed", seed))

    def __call__(self, logits: Tensor) -> list[int]:
        """``[B, V]`` -> a token for each row."""
        peaks, best = logits.max(-1)
        check_logits(peaks)
        if self.temperature == 0:
            return best.tolist()

        scores, tokens = ((logits.double() - peaks[:, None]) / self.temperature).cpu(), None
        if self.top_k is not None or self.top_p is not None:
            scores, tokens = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        odds = scores.softmax(-1)
        if self.top_p is not None:
            odds = odds.masked_fill(odds.cumsum(-1) - odds >= self.top_p, 0)
        if self.min_p:
            odds = odds.masked_fill(odds < self.min_p * odds.amax(-1, keepdim=True), 0)
        choice = torch.multinomial(odds, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(-1, choice))[:, 0].tolist()
