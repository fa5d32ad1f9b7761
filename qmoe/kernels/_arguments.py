"""What the kernels take, on any device."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qmoe.formats import QuantWeight, Weight

ACTIVATIONS = (None, "relu", "gelu_tanh", "gelu", "fast_gelu", "silu", "relu2")
DEEPEST_EXACT = 2**17 - 1  # that many int8 products always fit an int32


class SequenceLayout(NamedTuple):
    """Which queries and keys belong to each sequence."""

    query_lengths: Tensor | None
    key_lengths: Tensor | None
    block_table: Tensor | None
    causal: bool


class AttentionForm(NamedTuple):
    """The settings of rotary attention. In a `rolling` cache, positions wrap around."""

    scale: float
    amplitude: float
    window: int | None
    rolling: bool


class InputMap(NamedTuple):
    """What an input goes through on its way to a weight: each ``[..., parts, K or 1]``, or None."""

    order: Tensor | None
    scale: Tensor | None
    offset: Tensor | None

    @property
    def parts(self) -> int:
        """How many runs of a matrix's rows have a map of their own; 0 if there is none."""
        return next((tensor.shape[-2] for tensor in self if tensor is not None), 0)


def input_map_of(weight: Weight) -> InputMap:
    if isinstance(weight, QuantWeight):
        return InputMap(weight.order, weight.input_scale, weight.input_offset)
    return InputMap(None, None, None)


def int8_scaling(weight: Weight) -> Literal["block", "token"] | None:
    """What shares a scale when the kernel quantizes its input; None if that stays in floats."""
    if not isinstance(weight, QuantWeight):
        return None
    if weight.scheme.activations != "int8" or weight.scheme.static:  # its input map does that
        return None
    return "token" if weight.scheme.per_token else "block"


def sums_exactly(weight: Weight) -> bool:
    """Whether its products with int8 codes, one scale per token, are summed in int32."""
    if not isinstance(weight, QuantWeight) or weight.codes.dtype != torch.int8:
        return False
    one_scale = weight.scale.shape[-1] == 1 and weight.offset is None
    return one_scale and weight.in_features <= DEEPEST_EXACT
