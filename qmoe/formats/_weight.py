"""The one layout of a quantized weight, in memory and in every kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.memory import Device, allocate
from qmoe.formats._minifloats import decode_e8m0
from qmoe.formats._packing import join_nibbles, unpack_int4, words_to_bytes
from qmoe.formats._scheme import Scheme

TENSORS = ("codes", "scale", "offset", "row_scale", "order", "input_scale", "input_offset")


class QuantWeight(NamedTuple):
    """A quantized weight, ``W = (codes + offset) * scale``, of shape ``[..., N, K]``.

    Attributes:
        codes: ``[..., N, K]`` of int8, float8_e4m3fn or HiFloat8 bytes; for 4 bits, uint8
            ``[..., N, ceil(K / 2)]``. Ascend's int32 words ``[..., N, K / 8]`` are read too; their
            int4 is two's complement. A table's codes take ``4 * bits`` bytes for each group.
        scale: ``[..., N, G]``, one for each group of input channels. The last may be short.
        offset: like `scale`, or None.
        scheme: how it is coded.
        in_features: `K`, which packed codes alone cannot tell.
        row_scale: ``[..., N, 1]``, which multiplies `scale`: fp32 for nvfp4, and bf16 for tables.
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
                tensor.fill_(scheme.coding.zero_byte)
            elif name == "scale" and scheme.coding.levels:  # which need not have a zero
                tensor.zero_()
            else:
                tensor.fill_(0 if "offset" in name else 127 if dtype == torch.uint8 else 1)
        return QuantWeight(**tensors, scheme=scheme, in_features=k)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of W, ``[..., N, K]``."""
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


Weight = Tensor | QuantWeight


def codes_of(weight: Weight) -> Tensor:
    """A quantized weight's codes, or a float weight itself."""
    return weight.codes if isinstance(weight, QuantWeight) else weight


def in_features(weight: Weight) -> int:
    if isinstance(weight, QuantWeight):
        return weight.in_features
    return weight.shape[-1] if weight.ndim else 0


def group_width(weight: Weight) -> int:
    """How many columns share a scale."""
    k = in_features(weight)
    return min(weight.scheme.group_size or k, k) if isinstance(weight, QuantWeight) else k


def tensors_of(weight: QuantWeight) -> dict[str, Tensor]:
    return {name: getattr(weight, name) for name in TENSORS if getattr(weight, name) is not None}


def map_tensors(weight: QuantWeight, change: Callable[[Tensor], Tensor]) -> QuantWeight:
    changed: dict[str, Any] = {name: change(t) for name, t in tensors_of(weight).items()}
    return weight._replace(**changed)


def restacked(weight: QuantWeight, count: int) -> QuantWeight:
    """The same rows as a stack of `count` matrices: gate and up apart, say, or together again."""
    return map_tensors(weight, lambda tensor: tensor.reshape(count, -1, tensor.shape[-1]))


def maps_input(weight: Weight) -> bool:
    """Whether an input is reordered or rounded on its way to the codes."""
    return isinstance(weight, QuantWeight) and (weight.scheme.ordered or weight.scheme.static)


def tensor_specs(
    scheme: Scheme, n: int, k: int, parts: int = 1
) -> dict[str, tuple[tuple[int, int], torch.dtype]]:
    """The shape and dtype of each tensor that an ``[n, k]`` weight has."""
    dtype, width, groups = layout(scheme, k)
    specs = {"codes": ((n, width), dtype), "scale": ((n, groups), scheme.scale_dtype)}
    if scheme.offsets:
        specs["offset"] = (n, groups), scheme.coding.offset_dtype or scheme.scale_dtype
    if scheme.coding.row_scale:
        specs["row_scale"] = (n, 1), scheme.coding.row_scale
    if scheme.ordered:
        specs["order"] = (parts, k), torch.int32
    if scheme.static:
        specs["input_scale"] = specs["input_offset"] = (parts, 1), torch.float32
    return specs


def layout(scheme: Scheme, k: int) -> tuple[torch.dtype, int, int]:
    """For a row of `k` weights: the dtype and the length of its codes, and its number of scales."""
    groups = (k + scheme.group_size - 1) // scheme.group_size if scheme.group_size else 1
    stored = groups * scheme.group_size if scheme.coding.levels else k
    return scheme.coding.storage, (stored * scheme.bits + 7) // 8, groups


def packing_of(codes: Tensor, k: int) -> Literal["bytes", "words", "words along N"]:
    """How a weight's codes are packed, which only their dtype and shape tell.

    Words are Ascend's: ``[..., N, K / 8]``, or ``[..., N / 8, K]`` from a ``[K, N]`` weight.
    """
    if codes.dtype != torch.int32:
        return "bytes"
    return "words along N" if codes.shape[-1] == k else "words"


def out_features(codes: Tensor, k: int) -> int:
    return codes.shape[-2] * (8 if packing_of(codes, k) == "words along N" else 1)


def element_of(weight: Weight) -> str:
    """The kernels' name for one of its codes as it is stored, or "float"."""
    if not isinstance(weight, QuantWeight):
        return "float"
    coding, packing = weight.scheme.coding, packing_of(weight.codes, weight.in_features)
    return coding.word_element if coding.word_element and packing != "bytes" else coding.element


def byte_codes(weight: QuantWeight) -> Tensor:
    """Its codes as `QuantWeight.zeros` lays them out, even if they are stored in words."""
    codes, coding = weight.codes, weight.scheme.coding
    packing = packing_of(codes, weight.in_features)
    if packing == "bytes":
        return codes
    if packing == "words":
        return words_to_bytes(codes, signed=coding.integer)
    columns = words_to_bytes(codes.mT, signed=coding.integer)
    halves = unpack_int4(columns, 2 * columns.shape[-1]).mT.add(8).to(torch.uint8)
    return join_nibbles(halves)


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
    coding = weight.scheme.coding
    q = coding.decode(coding.unpack(byte_codes(weight), weight.in_features))
    return q if weight.offset is None else q + per_channel(weight, weight.offset)


def copy_into(target: QuantWeight, source: QuantWeight) -> None:
    """What `source` lacks, such as offsets, is left as it is."""
    for name, tensor in tensors_of(source).items():
        getattr(target, name).copy_(tensor)
