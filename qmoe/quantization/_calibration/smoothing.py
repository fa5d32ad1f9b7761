"""Choosing smoothing scales: ``x @ W.T`` becomes ``(x / s) @ (W * s).T``.

A channel that is far larger than its neighbours coarsens their codes, in activations and in weights
alike. As in SmoothQuant and AWQ, `s` is a power of the ratio of the two sizes. The power is the one
for which the two kinds of rounding are expected to add the least noise to the product.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats import BLOCK, CODINGS, Scheme
from qmoe.quantization._calibration.inputs import Inputs, typical

_POWERS = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75)
_MOST_DOUBLINGS = 6
_ROWS = 256  # of a weight, which stand for all
_FLOOR = 0.3  # of a typical channel's energy: one that was quiet here may not be on other text
COMPENSATED = 0.6  # about what GPTQ leaves of the weights' noise
_LEAST_GAIN = 0.97
# The steps from zero to a group's peak, where they are not taken to be the coding's `largest`.
_STEPS = {"int4": 8, "nvfp4": 8, "table4": 9, "table3": 4.4, "table2": 2.2}


def smoothing_scales(
    inputs: Inputs,
    readers: Sequence[tuple[Tensor, Scheme]],
    *,
    foldable: Callable[[Tensor], Tensor] = torch.exp2,
    tie: Callable[[Tensor], Tensor] = lambda energy: energy,
) -> Tensor | None:
    """``[K]``, or None if smoothing would not pay.

    Args:
        readers: the weights ``[..., K]`` that meet these inputs.
        foldable: the nearest scales that may be used, for the binary logarithms of those wanted.
        tie: averages over the channels that must share a scale.
    """
    samples = [(_some_rows(weight), weight.numel(), scheme) for weight, scheme in readers]
    energies = inputs.energy, torch.stack([n * w.square().mean(0) for w, n, _ in samples]).sum(0)
    if not all(energy.any() for energy in energies):
        return None
    of_inputs, of_weights = (tie(e + _FLOOR * typical(e)).log2() for e in energies)
    doublings = (of_inputs - of_weights) / 2
    doublings -= doublings.median()

    sample = inputs.sample

    def noise(scales: Tensor) -> float:
        x, energy = sample / scales, inputs.energy / scales.square()
        return sum(n * _noise(x, energy, w * scales, scheme) for w, n, scheme in samples)

    best, least = None, _LEAST_GAIN * noise(torch.ones_like(doublings))
    for power in _POWERS:
        exponents = (power * doublings).clamp(-_MOST_DOUBLINGS, _MOST_DOUBLINGS)
        scales = foldable(exponents)
        if (found := noise(scales)) < least:
            best, least = scales, found
    return best


def _some_rows(weight: Tensor) -> Tensor:
    rows = weight.flatten(0, -2)
    return rows[:: len(rows) // _ROWS | 1].float()


def _noise(x: Tensor, energy: Tensor, weight: Tensor, scheme: Scheme) -> float:
    total, coding = 0.0, CODINGS[scheme.weights]
    if coding.integer or coding.bits < 8:  # an 8-bit float's error is relative: no scale changes it
        steps = _STEPS.get(scheme.weights, coding.largest)
        total += COMPENSATED * _rounding_noise(weight, scheme.group_size, energy) / steps**2
    if scheme.activations == "int8":
        size = 0 if scheme.per_token else BLOCK
        total += _rounding_noise(x, size, weight.square().mean(0)) / 127**2
    return total


def _rounding_noise(rounded: Tensor, size: int, other_energy: Tensor) -> float:
    """A group's step goes with its peak, and its errors meet that group of the other factor."""
    size = min(size or len(other_energy), len(other_energy))
    peaks, energy = (
        pad(t, (0, -t.shape[-1] % size)).unflatten(-1, (-1, size)) for t in (rounded, other_energy)
    )
    return float((peaks.abs().amax(-1).square().mean(0) * energy.sum(-1)).sum())
