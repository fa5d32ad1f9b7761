"""Ascend's msModelSlim: W8A8, W8A8_DYNAMIC and W4A8_DYNAMIC."""

import math
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import SCALAR, Reader, Spec, Stored, Tensors, option
from qmoe.formats import QuantWeight, Scheme

_LABELS = ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")


def _output_scale(tensors: Tensors) -> Tensor:
    scale = tensors["deq_scale"]  # an int64 holds the bits of a float32
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


def _packed(stored: Stored) -> bool:
    """Two rows to a byte. Older int4 files spend a byte on each value."""
    rows = stored.shape("weight_scale")[:1]
    return tuple(2 * n for n in stored.shape("weight")[:1]) == rows


class ModelSlim(Reader):
    """The reader of msModelSlim checkpoints, whose description labels each tensor."""

    # Some exports give a static layer its weight scale twice.
    unneeded = ("scale_bias", "weight_scale", "weight_offset")

    def __init__(self, options: Json) -> None:
        option(options, "optional", [{}], {})  # rotations, for one
        self._labels = options

    def scheme(self, stored: Stored) -> Scheme | None:
        if not (stored.has("weight_scale", "deq_scale") or stored.has_codes):
            return None
        label = self._labels.get(stored.name("weight"), "FLOAT")
        if label not in (*_LABELS, "FLOAT"):
            raise ValueError(f"{stored.module}: is {label}; qmoe reads {', '.join(_LABELS)}")
        if label == "W8A8" or stored.has("deq_scale"):
            return Scheme.parse("w8a8-static")
        four_bits = label == "W4A8_DYNAMIC" or _packed(stored)
        scheme = Scheme.parse("w4a8-channel-token" if four_bits else "w8a8-token")
        return replace(scheme, scale_dtype=stored.scale_dtype("weight_scale"))

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        if scheme.static:
            return {
                "weight": Spec((n, k), [torch.int8]),
                "input_scale": SCALAR,
                "input_offset": SCALAR._replace(dtypes=(*FLOATS, torch.int8)),
                "deq_scale": Spec((n,), [torch.float32, torch.int64]),
                "quant_bias": Spec((n,), [torch.int32]),
            }
        codes = Spec((n // 2 if _packed(stored) else n, k), [torch.int8])
        return {"weight": codes, "weight_scale": Spec((n, 1)), "weight_offset": Spec((n, 1))}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        codes = tensors["weight"]
        if scheme.static:
            scale = _output_scale(tensors)[:, None] / tensors["input_scale"].float()
            weight = QuantWeight(codes, scale, None, scheme, k)
            return base.with_static_input(weight, tensors["input_scale"], tensors["input_offset"])
        if len(codes) != n:
            codes = rearrange([codes << 4 >> 4, codes >> 4], "half n k -> (n half) k")
        weight = QuantWeight(scheme.coding.pack(codes), tensors["weight_scale"], None, scheme, k)
        return base.with_any_zero_points(weight, tensors["weight_offset"])

    def folded_bias(self, tensors: Tensors) -> Tensor | None:
        """`quant_bias` holds it in steps of `deq_scale`, less what the input's offset adds."""
        if "quant_bias" not in tensors:
            return None
        added = tensors["weight"].sum(1, dtype=torch.int32) * tensors["input_offset"].double()
        steps = tensors["quant_bias"] + added
        rounding = 0.5 + added.abs() * torch.finfo(torch.float32).eps  # all a zero bias can leave
        return (steps * _output_scale(tensors) * (steps.abs() > rounding).any()).float()

    def count(self, stored: Stored, scheme: Scheme) -> int:
        packed = not scheme.static and _packed(stored)
        return math.prod(stored.shape("weight")) * (2 if packed else 1)
