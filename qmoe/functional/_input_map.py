"""What an ordered or a static scheme does to an input, before the kernels see it."""

from dataclasses import replace

import torch
from torch import Tensor

from qmoe.formats._weight import QuantWeight
from qmoe.functional._checks import check


def count_parts(weight: QuantWeight) -> int:
    """How many runs of rows have a map of their own, once the maps have been checked."""
    (*stack, n, k), scheme = weight.shape, weight.scheme
    wanted = {"order": (k, torch.int32)} if scheme.ordered else {}
    if scheme.static:
        wanted |= {"input_scale": (1, torch.float32), "input_offset": (1, torch.float32)}
    parts = 0
    for name, (width, dtype) in wanted.items():
        if (tensor := getattr(weight, name)) is None:
            raise ValueError(f"weight {name}: expected a tensor, since the scheme is {scheme}")
        if not parts:
            given = tensor.shape[-2] if stack and tensor.ndim > 1 else 1
            parts = given if given and n % given == 0 else 1
        check(f"weight {name}", tensor, (*stack, parts, width), (dtype,), weight.codes.device)
    return parts


def without_map(weight: QuantWeight) -> QuantWeight:
    """The weight as it meets an input that has been through `map_input`."""
    scheme = weight.scheme
    activations = "float" if scheme.static else scheme.activations
    scheme = replace(scheme, activations=activations, static=False, ordered=False)
    return QuantWeight(weight.codes, weight.scale, weight.offset, scheme, weight.in_features)


def map_input(x: Tensor, weight: QuantWeight, part: Tensor | int = 0) -> Tensor:
    """`x` ``[..., K]`` for one part of the weight, or for one part per row of `x`."""

    def own(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -2)[part]

    if weight.order is not None:
        x = x.gather(-1, own(weight.order).long().expand_as(x))
    if weight.input_scale is not None and weight.input_offset is not None:
        x, scale, offset = x.float(), own(weight.input_scale), own(weight.input_offset)
        codes = (x.detach() / scale + offset).round().clamp(-128, 127)
        x = (codes - offset) * scale + (x - x.detach())  # the gradient passes straight through
    return x
