"""Running totals of the scores, in memory that does not depend on the number of tokens."""

import math

import torch
from torch import Tensor, nn

from qmoe.distributed import ParallelExperts
from qmoe.layers import QuantModule

_ROWS = 64  # of logits at once, since they are widened to fp64
# Divergences are counted in bins that are 0.1% wide, from 1e-16 to 1e8.
_SMALLEST, _BIN, _BINS = 1e-16, 1e-3, 56_000


class Scores:
    """Perplexity, KL divergence and top-1 agreement, gathered a window at a time."""

    def __init__(self) -> None:
        self.tokens = self._agreements = 0
        self._loss = self._reference_loss = self._kl = self._kl_squared = 0.0
        self._counts = torch.zeros(_BINS, dtype=torch.long, device="cpu")

    def add(self, logits: Tensor, reference: Tensor | None, targets: Tensor) -> None:
        """Logits ``[T, V]``, and the tokens that followed."""
        if reference is not None and reference.shape != logits.shape:
            raise ValueError(
                f"reference: has a vocabulary of {reference.shape[-1]}, and the model one of "
                f"{logits.shape[-1]}"
            )
        for first in range(0, len(targets), _ROWS):
            rows = slice(first, first + _ROWS)
            q, next_tokens = _log_probabilities("model", logits[rows]), targets[rows, None].cpu()
            self.tokens += len(q)
            self._loss -= float(q.gather(1, next_tokens).sum())
            if reference is not None:
                p = _log_probabilities("reference", reference[rows])
                self._reference_loss -= float(p.gather(1, next_tokens).sum())
                self._compare(p, q)

    def _compare(self, p: Tensor, q: Tensor) -> None:
        self._agreements += int((p.argmax(1) == q.argmax(1)).sum())
        kl = (p.exp() * (p - q)).masked_fill(p.isneginf(), 0).sum(1).clamp(min=0)
        self._kl += float(kl.sum())
        self._kl_squared += float(kl.square().sum())
        bins = ((kl / _SMALLEST).log() / _BIN).clamp(0, _BINS - 1).long()
        self._counts.index_add_(0, bins, torch.ones_like(bins))

    def _perplexity(self, loss: float) -> float:
        return float(torch.tensor(loss / self.tokens, dtype=torch.float64).exp())  # may be infinite

    def figures(self) -> dict[str, float]:
        found, count = {"perplexity": self._perplexity(self._loss)}, self.tokens
        if not self._counts.any():
            return found
        mean = self._kl / count
        variance = max(self._kl_squared / count - mean**2, 0) / max(count - 1, 1)
        top = int(torch.searchsorted(self._counts.cumsum(0), math.ceil(0.99 * count)))
        return found | {
            "reference_perplexity": self._perplexity(self._reference_loss),
            "mean_kl": mean,
            "mean_kl_error": math.sqrt(variance),
            "p99_kl": _SMALLEST * math.exp((top + 0.5) * _BIN) if top else 0.0,
            "top1_agreement": self._agreements / count,
        }


def _log_probabilities(name: str, logits: Tensor) -> Tensor:
    found = logits.cpu().double().log_softmax(-1)
    if found.isnan().any():
        raise ValueError(f"{name}: its logits hold NaN or infinity")
    return found


def bits_per_weight(model: nn.Module) -> float:
    """Scales and offsets count as bits, but not as weights. Tied tensors count once."""
    weights: dict[Tensor, int] = {p: p.numel() for p in model.parameters()}
    for layer in model.modules():
        if isinstance(layer, QuantModule):
            weights |= dict.fromkeys(layer._exact_parameters().values(), 0)
            weights[layer.weight] = math.prod(layer.quant_weight.shape)
    times: dict[Tensor, float] = {}  # a rank's share of the experts stands for all
    for layer in model.modules():
        if isinstance(layer, ParallelExperts):
            if not layer.share:
                return math.nan
            times |= dict.fromkeys(layer.parameters(), layer.num_experts / len(layer.share))
    bits = sum(8 * p.nbytes * times.get(p, 1) for p in weights)
    return bits / max(sum(count * times.get(p, 1) for p, count in weights.items()), 1)
