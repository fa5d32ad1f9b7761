"""The one layout of a quantized weight, in memory and in every kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe.formats._memory import Device, allocate
from qmoe.formats._packing import unpack_int4
from qmoe.formats._scheme import Scheme


class QuantWeight(NamedTuple):
    """``W = (codes + offset) * scale``, of shape ``[..., N, K]`` with ``K = in_features``.

    Attributes:
        codes: int8 ``[..., N, K]``, or for int4 the bytes of `pack_int4`.
        scale: float ``[..., N, G]``, one for each group of input channels. The last may be short.
        offset: like `scale`, or None.
    """

    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    scheme: Scheme
    in_features: int

    @staticmethod
    def zeros(shape: tuple[int, ...], scheme: str | Scheme, device: Device = None) -> QuantWeight:
        """A weight of the given ``[..., N, K]`` that is zero everywhere."""
        scheme = Scheme.parse(scheme)
        *rows, k = shape
        dtype, width, groups = layout(scheme, k)
        codes = allocate((*rows, width), dtype, device, huge_pages=True)
        codes.fill_(0x88 if scheme.bits == 4 else 0)
        scale = allocate((*rows, groups), scheme.scale_dtype, device, huge_pages=True).fill_(1)
        return QuantWeight(
            codes, scale, torch.zeros_like(scale) if scheme.offsets else None, scheme, k
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.in_features)

    def select(self, index: int | slice | Tensor | tuple[int | slice, ...]) -> QuantWeight:
        """Index the leading dimensions: one expert, say, or some rows."""
        offset = None if self.offset is None else self.offset[index]
        return self._replace(codes=self.codes[index], scale=self.scale[index], offset=offset)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """W as floats."""
        return (shifted_codes(self) * per_channel(self, self.scale)).to(dtype)


def layout(scheme: Scheme, k: int) -> tuple[torch.dtype, int, int]:
    """For a row of `k` weights: the dtype and the length of its codes, and its number of scales."""
    groups = (k + scheme.group_size - 1) // scheme.group_size if scheme.group_size else 1
    if scheme.weights == "int4":
        return torch.uint8, (k + 1) // 2, groups
    return torch.int8, k, groups


def per_channel(weight: QuantWeight, per_group: Tensor) -> Tensor:
    """Scales or offsets as fp32 that broadcasts against ``[..., N, K]``."""
    if per_group.shape[-1] == 1:
        return per_group.float()
    spread = per_group.float().repeat_interleave(weight.scheme.group_size, dim=-1)
    return spread[..., : weight.in_features]


def shifted_codes(weight: QuantWeight) -> Tensor:
    """``codes + offset`` as fp32 ``[..., N, K]``."""
    q = unpack_int4(weight.codes, weight.in_features) if weight.scheme.bits == 4 else weight.codes
    return q.float() if weight.offset is None else q + per_channel(weight, weight.offset)


def copy_into(target: QuantWeight, source: QuantWeight) -> None:
    target.codes.copy_(source.codes)
    target.scale.copy_(source.scale)
    if target.offset is not None and source.offset is not None:
        target.offset.copy_(source.offset)
