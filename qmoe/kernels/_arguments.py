"""What the kernels take, on any device."""

from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qmoe.formats import QuantWeight, Weight

ACTIVATIONS = (None, "relu", "gelu_tanh", "gelu", "fast_gelu", "silu", "relu2")
DEEPEST_EXACT = 2**17 - 1  # that many int8 products always fit an int32

# A GPU's kernel gets a row's length as a count of these, and the rest is compiled in. Then the
# compiler knows how rows are aligned, and yet one kernel serves many lengths.
SPAN = 256
# With more rows than this for a matrix, or for each of a stack, a GPU always takes the same tile.
MOST_ROWS, MOST_GROUPED_ROWS = 512, 64

# Set while a GPU's fast matmuls are not to be trusted, so that the general kernel takes their work.
general_only = ContextVar("qmoe_general_only", default=False)

_constants: dict[int, Tensor] = {}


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


def constant(tensor: Tensor) -> Tensor:
    """Declare a table that never changes, so that calls may keep its address. It is never freed."""
    _constants[id(tensor)] = tensor
    return tensor


def is_constant(tensor: Tensor) -> bool:
    return id(tensor) in _constants


def sorts_picks(picks: int, top_k: int, experts: int) -> bool:
    """Whether a GPU sorts by expert. A few picks rarely share one, so each gets a tile instead."""
    return picks > top_k and 4 * picks > experts
