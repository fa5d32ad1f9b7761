"""What the kernels take, on any device."""

import math
from contextvars import ContextVar
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qmoe.formats import QuantWeight, Weight

ACTIVATIONS = (None, "relu", "gelu_tanh", "gelu", "fast_gelu", "silu", "relu2", "sigmoid")
MX_ROUNDINGS = ("rint", "round", "floor")  # the enum Rounding
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
L2_EPS = 1e-6  # joins the sum of squares of the delta rule's queries and keys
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


class StateSlots(NamedTuple):
    """Where an op finds each sequence's recurrent state, and leaves the next one.

    ``cache[i].state_slots`` gives one. With `T` slots, the state of row `b` after `n` tokens is
    ``values[rows[b], n % T]``, and after none it is zeros, whatever that slot holds.

    Attributes:
        values: contiguous ``[sequences, T, ...]``.
        rows: ``[B]``, different ones.
        starts: ``[B]``, how many tokens each has had.
        lengths: ``[B]``, how many of the call's tokens are real; all if None. The others leave the
            state alone, and their results are zeros.
    """

    values: Tensor
    rows: Tensor
    starts: Tensor
    lengths: Tensor | None = None


class ScanInputs(NamedTuple):
    """The gated delta rule's, or without `beta` Mamba2's: `C`, `B` and `x`, with `D` as `skip`."""

    q: Tensor
    k: Tensor
    v: Tensor
    dt: Tensor
    A_log: Tensor
    dt_bias: Tensor
    beta: Tensor | None
    skip: Tensor | None
    dt_min: float
    dt_max: float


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


def as_rows(tensor: Tensor, dims: int = 1) -> tuple[Tensor, int]:
    """A tensor whose last `dims` make dense rows at even steps, and the elements in such a step.

    A slice of a wider projection is one already, and so needs no copy.
    """
    width = math.prod(tensor.shape[-dims:])
    if tensor.is_contiguous():
        return tensor, width
    leading = [i for i in range(tensor.ndim - dims) if tensor.shape[i] > 1]
    pitch, expected = tensor.stride(leading[-1]) if leading else width, 1
    for i in reversed(range(tensor.ndim)):
        expected = pitch if i == tensor.ndim - dims - 1 else expected
        if tensor.shape[i] > 1 and tensor.stride(i) != expected:
            return tensor.contiguous(), width
        expected *= tensor.shape[i]
    return tensor, pitch


def constant(tensor: Tensor) -> Tensor:
    """Declare a table that never changes, so that calls may keep its address. It is never freed."""
    _constants[id(tensor)] = tensor
    return tensor


def is_constant(tensor: Tensor) -> bool:
    return id(tensor) in _constants


def sorts_picks(picks: int, top_k: int, experts: int) -> bool:
    """Whether a GPU sorts by expert. A few picks rarely share one, so each gets a tile instead."""
    return picks > top_k and 4 * picks > experts
