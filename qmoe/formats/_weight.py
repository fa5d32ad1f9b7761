"""The one layout of a quantized weight, in memory and in every kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.memory import Device, allocate
from qmoe.formats._minifloats import decode_e2m1, decode_e8m0, decode_hifloat8
from qmoe.formats._packing import unpack_int4, words_to_bytes
from qmoe.formats._scheme import Scheme

_CODE_DTYPES = {
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "hif8": torch.uint8,
    "mxfp4": torch.uint8,
    "nvfp4": torch.uint8,
}
TENSORS = ("codes", "scale", "offset", "row_scale", "order", "input_scale", "input_offset")


class QuantWeight(NamedTuple):
    """``W = (codes + offset) * scale``, of shape ``[..., N, K]`` with ``K = in_features``.

    Attributes:
        codes: ``[..., N, K]`` of int8, float8_e4m3fn or HiFloat8 bytes; for 4 bits, uint8
            ``[..., N, ceil(K / 2)]``. Ascend's int32 words ``[..., N, K / 8]`` are read too; their
            int4 is two's complement.
        scale: ``[..., N, G]``, one for each group of input channels. The last may be short.
        offset: like `scale`, or None.
        row_scale: for nvfp4, fp32 ``[..., N, 1]``, which multiplies `scale`.
        order: for an ordered scheme, int32 ``[..., P, K]``: the input channel of each column of
            `codes`. The rows are `P` equal parts, such as gate and up, each with its own.
        input_scale, input_offset: for a static scheme, fp32 ``[..., P, 1]``. An input's code is
            ``clamp(round(x / input_scale + input_offset))``.
    """

    codes: Tensor
    scale: Tensor
    offset: Tensor | None
    scheme: Scheme
    in_features: int
    row_scale: Tensor | None = None
    order: Tensor | None = None
    input_scale: Tensor | None = None
    input_offset: Tensor | None = None

    @staticmethod
    def zeros(
        shape: tuple[int, ...], scheme: str | Scheme, device: Device = None, *, parts: int = 1
    ) -> QuantWeight:
        """A weight of the given ``[..., N, K]`` that is zero everywhere."""
        scheme = Scheme.parse(scheme)
        *stack, n, k = shape
        tensors: dict[str, Any] = {"offset": None}
        for name, (size, dtype) in tensor_specs(scheme, n, k, parts).items():
            tensor = tensors[name] = allocate((*stack, *size), dtype, device, huge_pages=True)
            if name == "order":
                tensor.copy_(torch.arange(k, device=tensor.device))
            elif name == "codes":
                tensor.fill_(0x88 if scheme.weights == "int4" else 0)
            else:
                tensor.fill_(0 if "offset" in name else 127 if dtype == torch.uint8 else 1)
        return QuantWeight(**tensors, scheme=scheme, in_features=k)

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
        depth = len(index) if isinstance(index, tuple) else 1
        if maps_input(self) and depth > self.codes.ndim - 2:
            raise ValueError(f"index: expected whole matrices of a {self.scheme} weight")
        return map_tensors(self, lambda tensor: tensor[index])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """W as floats."""
        w = shifted_codes(self) * channel_scales(self)
        if self.order is not None:
            parts = w.unflatten(-2, (self.order.shape[-2], -1))
            places = self.order.argsort()[..., None, :].expand_as(parts)
            w = parts.gather(-1, places).flatten(-3, -2)
        return w.to(dtype)


def tensors_of(weight: QuantWeight) -> dict[str, Tensor]:
    return {name: getattr(weight, name) for name in TENSORS if getattr(weight, name) is not None}


def map_tensors(weight: QuantWeight, change: Callable[[Tensor], Tensor]) -> QuantWeight:
    changed: dict[str, Any] = {name: change(t) for name, t in tensors_of(weight).items()}
    return weight._replace(**changed)


def restacked(weight: QuantWeight, count: int) -> QuantWeight:
    """The same rows as a stack of `count` matrices: gate and up apart, say, or together again."""
    return map_tensors(weight, lambda tensor: tensor.reshape(count, -1, tensor.shape[-1]))


def maps_input(weight: Tensor | QuantWeight) -> bool:
    """Whether an input is reordered or rounded on its way to the codes."""
    return isinstance(weight, QuantWeight) and (weight.scheme.ordered or weight.scheme.static)


def tensor_specs(
    scheme: Scheme, n: int, k: int, parts: int = 1
) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of each tensor that an ``[n, k]`` weight has."""
    dtype, width, groups = layout(scheme, k)
    specs = {"codes": ((n, width), dtype), "scale": ((n, groups), scheme.scale_dtype)}
    if scheme.offsets:
        # Wider ones would make an int4 weight with small groups 8% larger than its file.
        specs["offset"] = (n, groups), torch.int8 if scheme.bits == 4 else scheme.scale_dtype
    if scheme.weights == "nvfp4":
        specs["row_scale"] = (n, 1), torch.float32
    if scheme.ordered:
        specs["order"] = (parts, k), torch.int32
    if scheme.static:
        specs["input_scale"] = specs["input_offset"] = (parts, 1), torch.float32
    return specs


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


def channel_scales(weight: QuantWeight) -> Tensor:
    scales = per_channel(weight, weight.scale)
    return scales if weight.row_scale is None else scales * weight.row_scale


def shifted_codes(weight: QuantWeight) -> Tensor:
    """``codes + offset`` as fp32 ``[..., N, K]``."""
    q = _decode(weight.codes, weight.scheme, weight.in_features)
    return q if weight.offset is None else q + per_channel(weight, weight.offset)


def _decode(codes: Tensor, scheme: Scheme, k: int) -> Tensor:
    if packed_along_outputs(codes, k):
        return _decode(codes.mT, scheme, out_features(codes, k)).mT
    if codes.dtype == torch.int32:
        codes = words_to_bytes(codes, signed=scheme.weights == "int4")
    if scheme.weights in ("mxfp4", "nvfp4"):
        return decode_e2m1(unpack_int4(codes, k) + 8)
    if scheme.weights == "hif8":
        return decode_hifloat8(codes)
    return (unpack_int4(codes, k) if scheme.weights == "int4" else codes).float()


def copy_into(target: QuantWeight, source: QuantWeight) -> None:
    """What `source` lacks, such as offsets, is left as it is."""
    for name, tensor in tensors_of(source).items():
        getattr(target, name).copy_(tensor)
