"""What the kernels take, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A weight as ops take it: codes or floats, scale, offset, and the scheme's name or "" for floats.
# nvfp4 has no offset, and its row scale takes that place.
FlatWeight = tuple[Tensor, Tensor | None, Tensor | None, str]
# An input map as ops take it: order, scale and offset, each [..., parts, 1 or K] or None.
FlatMap = Sequence[Tensor | None]

ACTIVATIONS = (None, "relu", "gelu_tanh", "gelu", "fast_gelu", "silu")
DEEPEST_EXACT = 2**17 - 1  # that many int8 products always fit an int32


class SequenceLayout(NamedTuple):
    """Which queries and keys belong to each sequence."""

    query_lengths: Tensor | None
    key_lengths: Tensor | None
    block_table: Tensor | None
    causal: bool


def sums_exactly(weight: FlatWeight, k: int) -> bool:
    """Whether its products with int8 codes, one scale per token, are summed in int32."""
    codes, scale, offset, _ = weight
    one_scale = scale is not None and scale.shape[-1] == 1 and offset is None
    return codes.dtype == torch.int8 and one_scale and k <= DEEPEST_EXACT
