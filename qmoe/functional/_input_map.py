"""What an ordered or a static scheme does to an input, on its way to the codes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import can_read, check, check_rows
from qmoe._runtime.memory import new_result
from qmoe.formats import QuantWeight, Weight, maps_input
from qmoe.functional._op import define_op
from qmoe.kernels import InputMap, input_map_of, ops

_NO_MAP = InputMap(None, None, None)


def split_map(weight: Weight) -> tuple[Weight, InputMap]:
    """The weight as it meets a mapped input, and the map."""
    if not (isinstance(weight, QuantWeight) and maps_input(weight)):
        return weight, _NO_MAP
    scheme, tensors = weight.scheme, input_map_of(weight)
    if [t is not None for t in tensors] != [scheme.ordered, scheme.static, scheme.static]:
        raise ValueError(
            f"weight: its order, input_scale and input_offset are not as {scheme} has them"
        )
    activations = "float" if scheme.static else scheme.activations
    scheme = replace(scheme, activations=activations, static=False, ordered=False)
    return QuantWeight(
        weight.codes, weight.scale, weight.offset, scheme, weight.in_features, weight.row_scale
    ), tensors


def check_map(
    name: str, tensors: InputMap, stack: Sequence[int], k: int, device: torch.device, most: int = 1
) -> int:
    """Returns how many parts it has, of the `most` that it may."""
    order, scale, offset = tensors
    if (first := scale if order is None else order) is None and offset is None:
        return 1
    parts = most if first is not None and first.shape[-2:-1] == (most,) else 1
    check(f"{name} order", order, (*stack, parts, k), (torch.int32,), device)
    for part, tensor in (("input_scale", scale), ("input_offset", offset)):
        check(f"{name} {part}", tensor, (*stack, parts, 1), (torch.float32,), device)
    if (scale is None) != (offset is None):
        raise ValueError(f"{name} input_scale: expected together with input_offset")
    return parts


def mapped(x: Tensor, tensors: InputMap, part: Tensor | int = 0) -> Tensor:
    """The definition: `x` ``[..., K]`` for one part of the stack, or for one part per row."""
    order, scale, offset = (t if t is None else t.flatten(0, -2)[part] for t in tensors)
    x = x.float()
    if order is not None:
        bad = (order < 0) | (order >= x.shape[-1])
        if can_read(order) and bad.any():
            raise ValueError(f"weight order: expected channels from 0 to {x.shape[-1] - 1}")
        x = x.gather(-1, order.masked_fill(bad, 0).long().expand_as(x)).masked_fill(bad, torch.nan)
    if scale is not None and offset is not None:
        codes = (x.detach() / scale + offset).round().clamp(-128, 127)
        x = (codes - offset) * scale + (x - x.detach())  # the gradient passes straight through
    return x


def map_input(x: Tensor, input_map: InputMap) -> Tensor:
    """`mapped`, as an op, for a map of one part."""
    return _op(_Arguments(x, input_map))


class _Arguments(NamedTuple):
    x: Tensor
    input_map: InputMap


def _outputs(a: _Arguments) -> Tensor:
    shape = check_rows("x", a.x)
    check_map("weight", a.input_map, (), shape[-1], a.x.device)
    return new_result(a.x, shape, torch.float32)


_op = define_op(
    "map_input",
    _Arguments,
    outputs=_outputs,
    definition=lambda a: mapped(a.x, a.input_map),
    kernel=lambda out, a: ops.map_input(out, a.x, a.input_map),
    only_on="cpu",
)
