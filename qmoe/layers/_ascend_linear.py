"""The weight of a `LinearWeightQuant` in the forms that Ascend's layer of that name takes."""

import torch

from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import ascend

WeightDtype = torch.dtype | int | None


def scheme_of(storage: torch.dtype, weight_dtype: WeightDtype, group_size: int) -> Scheme:
    """What codes that are stored as `storage` mean."""
    return ascend.coding_of(storage, weight_dtype == ascend.HIFLOAT8, group_size)


def zero_weight(
    n: int, k: int, weight_dtype: WeightDtype, group_size: int, offsets: bool, device: Device
) -> QuantWeight:
    """A new layer's tensors: 4-bit codes are in words, and scales without groups are a vector."""
    storage = ascend.STORAGE[weight_dtype or torch.int8]
    scheme = scheme_of(storage, weight_dtype, group_size)
    codes, scale, *_ = weight = QuantWeight.zeros((n, k), scheme, device)
    if storage.itemsize == 4:
        if k % 8:
            raise ValueError(f"in_features: expected a multiple of 8 for 4-bit words, got {k}")
        codes = codes.zero_().view(storage)
    scale = scale if scheme.group_size else scale[:, 0]
    offset = torch.zeros_like(scale) if offsets else None
    return weight._replace(codes=codes, scale=scale, offset=offset)
