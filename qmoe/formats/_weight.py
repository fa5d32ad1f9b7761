"""The one layout of a quantized weight, in memory and in every kernel."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe.formats._memory import Device, allocate
from qmoe.formats._minifloats import decode_e2m1, decode_e8m0, decode_hifloat8
from qmoe.formats._packing import unpack_int4, words_to_bytes
from qmoe.formats._scheme import Scheme

_CODE_DTYPES = {
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "hif8": torch.uint8,
    "mxfp4": torch.uint8,
}


class QuantWeight(NamedTuple):
    """``W = (codes + offset) * scale``, of shape ``[..., N, K]`` with ``K = in_features``.

    Attributes:
        codes: ``[..., N, K]`` of int8, float8_e4m3fn or HiFloat8 bytes; for 4 bits, uint8
            ``[..., N, ceil(K / 2)]``. Ascend's int32 words ``[..., N, K / 8]`` are read too; their
            int4 is two's complement.
        scale: ``[..., N, G]``, one for each group of input channels. The last may be short.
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
        codes.fill_(0x88 if scheme.weights == "int4" else 0)
        scale = allocate((*rows, groups), scheme.scale_dtype, device, huge_pages=True)
        scale.fill_(127 if scale.dtype == torch.uint8 else 1)
        return QuantWeight(
            codes, scale, torch.zeros_like(scale) if scheme.offsets else None, scheme, k
        )

    @property
    def shape(self) -> tuple[int, ...]:
        k = self.in_features
        return (
            (*self.codes.shape[:-2], out_features(self.codes, k), k)
            if self.codes.ndim > 1
            else (k,)
        )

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
    return _CODE_DTYPES[scheme.weights], (k + 1) // 2 if scheme.bits == 4 else k, groups


def packed_along_outputs(codes: Tensor, k: int) -> bool:
    """Whether these are words ``[..., N / 8, K]``, as Ascend packs a ``[K, N]`` weight."""
    return codes.dtype == torch.int32 and codes.shape[-1] == k


def out_features(codes: Tensor, k: int) -> int:
    return codes.shape[-2] * (8 if packed_along_outputs(codes, k) else 1)


def per_channel(weight: QuantWeight, per_group: Tensor) -> Tensor:
    """Scales or offsets as fp32 that broadcasts against ``[..., N, K]``."""
    per_group = decode_e8m0(per_group) if per_group.dtype == torch.uint8 else per_group.float()
    if per_group.shape[-1] == 1:
        return per_group
    spread = per_group.repeat_interleave(weight.scheme.group_size, dim=-1)
    return spread[..., : weight.in_features]


def shifted_codes(weight: QuantWeight) -> Tensor:
    """``codes + offset`` as fp32 ``[..., N, K]``."""
    q = _decode(weight.codes, weight.scheme, weight.in_features)
    return q if weight.offset is None else q + per_channel(weight, weight.offset)


def _decode(codes: Tensor, scheme: Scheme, k: int) -> Tensor:
    if packed_along_outputs(codes, k):
        return _decode(codes.mT, scheme, out_features(codes, k)).mT
    if codes.dtype == torch.int32:
        codes = words_to_bytes(codes, signed=scheme.weights == "int4")
    if scheme.weights == "mxfp4":
        return decode_e2m1(unpack_int4(codes, k) + 8)
    if scheme.weights == "hif8":
        return decode_hifloat8(codes)
    return (unpack_int4(codes, k) if scheme.weights == "int4" else codes).float()


def copy_into(target: QuantWeight, source: QuantWeight) -> None:
    target.codes.copy_(source.codes)
    target.scale.copy_(source.scale)
    if target.offset is not None and source.offset is not None:
        target.offset.copy_(source.offset)
