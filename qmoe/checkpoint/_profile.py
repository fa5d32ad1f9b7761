"""A few numbers that tell whether a layer's channels were rescaled, as smoothing does.

Rounding barely moves them, so an adapter still fits its base under another scheme.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats import QuantWeight
from qmoe.functional import Weight
from qmoe.layers import Experts, QuantModule

_BUCKETS = 13  # a prime, so that it does not fall in step with attention's heads
_EXPERTS = 2  # stand for all
_TOLERANCE = 0.1  # in doublings of a channel's size, root mean square


@torch.no_grad()
def profile(layer: Any) -> list[float]:
    """The logarithms of the sizes of its rows and columns, summed in buckets."""
    if isinstance(layer, Experts):
        weights = [_floats(weight, slice(_EXPERTS)) for weight in layer._weights()]
    else:
        weights = [_floats(layer.quant_weight if isinstance(layer, QuantModule) else layer.weight)]
    logs = []
    for energy in (weight.square().mean(dim) for weight in weights for dim in (-1, -2)):
        # The floor keeps out channels so small that rounding decides their size.
        sizes = (energy + 0.03 * energy.mean() + 1e-30).log2().flatten() / 2
        logs.append(sizes - sizes.mean())
    joined = torch.cat(logs).nan_to_num()
    sums = pad(joined, (0, -len(joined) % _BUCKETS)).view(-1, _BUCKETS).sum(0)
    return [round(total / len(joined) ** 0.5, 3) for total in sums.tolist()]


def differs(layer: Any, stored: list[float]) -> bool:
    """Whether the layer's profile is further from the `stored` one than rounding explains."""
    return math.dist(profile(layer), stored) > _TOLERANCE


def _floats(weight: Weight, experts: slice | None = None) -> Tensor:
    if isinstance(weight, QuantWeight):
        return (weight.select(experts) if experts else weight).dequantize()
    return (weight[experts] if experts else weight).float()
