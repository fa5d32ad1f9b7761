"""Estimating the KL divergence that rounding each matrix with each scheme would add.

To second order, errors `D` in a weight add ``sum(F * D ** 2) / 2``, where `F` is the diagonal of
the Fisher information: the mean square of the weight's gradient, if the labels are drawn from the
model's own predictions. So one backward pass serves all matrices and all schemes.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from qmoe._runtime.aliases import Progress
from qmoe._runtime.checks import prefixed
from qmoe._runtime.memory import release_holes
from qmoe.formats import BLOCK, Scheme
from qmoe.functional import quantize_weight
from qmoe.models import Decoder, Relay, part_of
from qmoe.quantization._calibration.passes import counter
from qmoe.quantization._calibration.smoothing import COMPENSATED

_ROWS = 128  # drawn from each gradient, to be rounded in place of the whole matrix
_LOGITS = 128  # tokens whose logits are held at once
_UNSCORED = 1 / 16  # of a window: its first tokens have little context, and are unlike all others

# Reads the part of a float decoder that has this prefix, and frees it afterwards.
Reading = Callable[[str], AbstractContextManager[Decoder]]


class Fisher:
    """A sample of a weight's rows, with the Fisher information that they stand for."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._energy = weight.flatten(0, -2), _row_norms(weight).square()
        self._rows: list[Tensor] = []
        self._diagonals: list[Tensor] = []

    def add(self, gradient: Tensor, random: torch.Generator) -> None:
        """A few rows may hold most of the loss, so they are drawn by their likely shares of it."""
        shares = (_row_norms(gradient).square() * self._energy).double()
        if not (total := shares.sum()).isfinite():
            raise ValueError("its gradient on the calibration text holds NaN or infinity")
        if total > 0:
            start = torch.rand((), generator=random, device="cpu")
            points = (torch.arange(_ROWS, device="cpu") + start.double()) / _ROWS
            drawn = torch.searchsorted(shares.cumsum(0), points * total, right=True)
            rows, counts = drawn.clamp(max=len(shares) - 1).unique(return_counts=True)
            stand_for = (counts / _ROWS * total / shares[rows]).float()[:, None]
            self._rows.append(self._weight[rows].float())
            self._diagonals.append(gradient.flatten(0, -2)[rows].float().square() * stand_for)

    def divergence(self, scheme: Scheme) -> float:
        """Summed over the tokens, if the weight is rounded without data."""
        if not self._rows:
            return 0.0
        rows = torch.cat(self._rows)
        errors = (quantize_weight(rows, scheme).dequantize() - rows).square()
        # A block's mean, or else the luck of a few weights would decide. Calibration rounds anew.
        errors = avg_pool1d(errors, BLOCK, ceil_mode=True).repeat_interleave(BLOCK, 1)
        return float((torch.cat(self._diagonals) * errors[:, : rows.shape[1]]).sum()) / 2

    def left_by_calibration(self) -> float:
        """About what share of `divergence` remains if the weight is smoothed and compensated.

        The best scales for the input channels turn the mean of their information into the square
        of its mean root. That predicts a sixth for Granite's q, k and v, and half for its experts.
        """
        if not self._rows or not (channels := torch.cat(self._diagonals).sum(0)).any():
            return 1.0
        return COMPENSATED * float(channels.sqrt().mean().square() / channels.mean())


def _row_norms(matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=-1).flatten().float()


class Meter:
    """Backward passes through one part of a decoder after another.

    Args:
        fitted: the weights that will be calibrated.

    Attributes:
        totals: by the name of a weight, the KL that each of its choices adds to all the tokens.
    """

    def __init__(self, choices: Mapping[str, Sequence[Scheme]], fitted: Collection[str]) -> None:
        self.totals = {name: dict.fromkeys(schemes, 0.0) for name, schemes in choices.items()}
        self._fitted, self._random = fitted, torch.Generator().manual_seed(0)

    def backward(self, model: Decoder, prefix: str, losses: Iterator[Tensor]) -> None:
        """`losses` computes each one only when it is asked, from the part with this prefix."""
        weights = {n: model.get_parameter(n) for n in self.totals if part_of(n) == prefix}
        fishers = {}
        for name, weight in weights.items():
            if weight.dtype == torch.float16:  # too narrow for gradients
                weight.data = weight.data.bfloat16()
            fishers[name] = Fisher(weight.requires_grad_().detach())
        with torch.enable_grad():
            for loss in (loss for loss in losses if loss.requires_grad):
                loss.backward()
                for name, weight in weights.items():
                    if weight.grad is not None:
                        with prefixed(f"{name}: "):
                            fishers[name].add(weight.grad, self._random)
                    weight.grad = None
                release_holes()
        for name, fisher in fishers.items():
            left = fisher.left_by_calibration() if name in self._fitted else 1.0
            for scheme in self.totals[name]:
                self.totals[name][scheme] += left * fisher.divergence(scheme)

    def loss(self, model: Decoder, x: Tensor) -> Tensor:
        """The cross entropy with labels that are drawn from the logits of the last states."""
        logs = model._scaled(model._head(x))[0].log_softmax(-1)
        if not logs.amax(-1).isfinite().all():
            raise ValueError("calibration: the model's logits on it hold NaN or infinity")
        return -logs.gather(1, logs.exp().multinomial(1, generator=self._random)).sum()


@torch.inference_mode(False)
@torch.no_grad()
def measure(
    reading: Reading,
    windows: Sequence[Tensor],
    choices: Mapping[str, Sequence[Scheme]],
    fitted: Collection[str],
    keep: Callable[[Tensor], Tensor],
    progress: Progress | None = None,
) -> dict[str, dict[Scheme, float]]:
    """By the name of a weight, the mean KL that each of its choices would add.

    It goes through the layers and back, with one in memory at a time.

    Args:
        fitted: the weights that will be calibrated.
        keep: puts a layer's input away until the backward pass needs it.
    """
    meter, windows = Meter(choices, fitted), [ids.clone() for ids in windows]
    with reading("") as model:
        states, config = [model._embed(ids) for ids in windows], model.config
    relays, step = [Relay(config) for _ in windows], counter(progress, 2 * config.num_layers + 2)
    inputs = []
    for i in range(config.num_layers):
        inputs.append([(copy.copy(r), keep(x)) for r, x in zip(relays, states, strict=True)])
        with reading(f"layers.{i}.") as model:
            states = [r.call(i, model.layers[i], x) for r, x in zip(relays, states, strict=True)]
        step()

    with reading("") as model:
        states = [x.requires_grad_() for x in states]
        lengths = (ids.numel() for ids in windows)
        scored = [torch.arange(int(n * _UNSCORED), n, device="cpu") for n in lengths]
        pieces = (
            x[:, at] for x, own in zip(states, scored, strict=True) for at in own.split(_LOGITS)
        )
        meter.backward(model, "", (meter.loss(model, x) for x in pieces))
    gradients = _gradients(states)
    step()
    for i in reversed(range(config.num_layers)):
        calls = [(relay, x.requires_grad_()) for relay, x in inputs.pop()]
        with reading(prefix := f"layers.{i}.") as model:
            outputs = (relay.call(i, model.layers[i], x) for relay, x in calls)
            meter.backward(model, prefix, map(_product, outputs, gradients))
        gradients = _gradients(x for _, x in calls)
        step()
    with reading("") as model:
        meter.backward(model, "", map(_product, map(model._embed, windows), gradients))
    step()
    tokens = sum(map(len, scored))
    return {name: {s: kl / tokens for s, kl in own.items()} for name, own in meter.totals.items()}


def _gradients(inputs: Iterable[Tensor]) -> list[Tensor]:
    return [cast(Tensor, x.grad) for x in inputs]


def _product(output: Tensor, gradient: Tensor) -> Tensor:
    """A loss that gives `output` this gradient."""
    return (output * gradient).sum()
