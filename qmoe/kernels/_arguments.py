"""What the kernels take, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe.formats import Scheme

# A weight as ops take it: codes or floats, scale, offset, and the scheme's name or "" for floats.
# nvfp4 has no offset, and its row scale takes that place.
FlatWeight = tuple[Tensor, Tensor | None, Tensor | None, str]
# An input map as ops take it: order, scale and offset, each [..., parts, 1 or K] or None.
FlatMap = Sequence[Tensor | None]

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


def take_apart(weight: FlatWeight, k: int) -> tuple[str, int, Tensor | None, Tensor | None]:
    """How it is coded, or "float"; the columns that share a scale; its offset; its row scale."""
    codes, _, third, name = weight
    if not name:
        return "float", k, None, None
    scheme = Scheme.parse(name)
    coding = "fp4" if scheme.weights in ("mxfp4", "nvfp4") else scheme.weights
    if codes.dtype == torch.int32 and coding == "int4":
        coding = "int4_signed"
    offset, row_scale = (None, third) if scheme.weights == "nvfp4" else (third, None)
    return coding, min(scheme.group_size or k, k), offset, row_scale


def sums_exactly(weight: FlatWeight, k: int) -> bool:
    """Whether its products with int8 codes, one scale per token, are summed in int32."""
    codes, scale, offset, _ = weight
    one_scale = scale is not None and scale.shape[-1] == 1 and offset is None
    return codes.dtype == torch.int8 and one_scale and k <= DEEPEST_EXACT
