"""Ascend's msModelSlim: its formats with 8-bit weights, and W4A8_DYNAMIC."""

import math
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import SCALAR, Spec, Stored, Tensors, option
from qmoe.checkpoint._readers.fp8 import Fp8
from qmoe.formats import QuantWeight, Scheme

_LABELS = {
    "W8A8": "w8a8-static",
    "W8A8S": "w8a8-static",
    "W8A8_DYNAMIC": "w8a8-token",
    "W8A8_MIX": "w8a8-token",  # its static scales serve only a node that does nothing but decode
    "W8A16": "w8a16",
    "W4A8_DYNAMIC": "w4a8-channel-token",
    "W8A8_MXFP8": "fp8",
    "WFP8AFP8_DYNAMIC": "fp8",
}
_STATIC = ("input_scale", "input_offset", "deq_scale", "quant_bias")


def _output_scale(tensors: Tensors) -> Tensor:
    scale = tensors["deq_scale"]  # an int64 holds the bits of a float32
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


def _packed(stored: Stored) -> bool:
    """Two rows to a byte. Older int4 files spend a byte on each value."""
    rows = stored.shape("weight_scale")[:1]
    return tuple(2 * n for n in stored.shape("weight")[:1]) == rows


class ModelSlim(Fp8):
    """The reader of msModelSlim checkpoints, whose description labels each tensor."""

    # Some exports give a static layer its weight scale twice, or a dynamic one static scales too.
    unneeded = ("scale_bias", "weight_scale", "weight_offset", *_STATIC)
    adds_biases = True  # smoothing shifts a norm's output, and takes that back in what follows

    def __init__(self, options: Json) -> None:
        super().__init__({})
        # Under "optional", QuaRot only records a rotation that the weights already hold.
        for scope in options.get("optional") or {}:
            option({"optional": scope}, "optional", ["quarot"])
        base.refuse_rotations({"rotation": (options.get("metadata") or {}).get("quarot")})
        self._labels = options

    def scheme(self, stored: Stored) -> Scheme | None:
        if not (stored.has("weight_scale", "deq_scale") or stored.has_codes):
            return None
        label = self._labels.get(stored.name("weight"), "FLOAT")
        if label not in (*_LABELS, "FLOAT"):
            raise ValueError(f"{stored.module}: is {label}; qmoe reads {', '.join(_LABELS)}")
        if label == "FLOAT":  # the description does not name it, so the tensors must tell
            label = "W8A8" if stored.has("deq_scale") else "W8A8_DYNAMIC"
        scheme = Scheme.parse(_LABELS[label])
        if not scheme.coding.integer:
            return super().scheme(stored)
        if scheme.static:
            return scheme
        if scheme.per_token and _packed(stored):
            scheme = Scheme.parse(_LABELS["W4A8_DYNAMIC"])
        return replace(scheme, scale_dtype=stored.scale_dtype("weight_scale"))

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        if not scheme.coding.integer:
            return super().specs(stored, scheme, n, k)
        # By default its older interface gives a whole tensor one scale.
        whole = stored.shape("deq_scale" if scheme.static else "weight_scale") == (1,)
        if scheme.static:
            return {
                "weight": Spec((n, k), [torch.int8]),
                "input_scale": SCALAR,
                "input_offset": SCALAR._replace(dtypes=(*FLOATS, torch.int8)),
                "deq_scale": Spec((1 if whole else n,), [torch.float32, torch.int64]),
                "quant_bias": Spec((n,), [torch.int32]),
            }
        codes = Spec((n // 2 if scheme.bits == 4 and _packed(stored) else n, k), [torch.int8])
        scale = Spec((1,) if whole else (n, 1))
        return {"weight": codes, "weight_scale": scale, "weight_offset": scale}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        if not scheme.coding.integer:
            return super().decode(stored, tensors, scheme, n, k)
        codes = tensors["weight"]
        if scheme.static:
            scale = base.spread_rows(_output_scale(tensors), n) / tensors["input_scale"].float()
            weight = QuantWeight(codes, scale, None, scheme, k)
            return base.with_static_input(weight, tensors["input_scale"], tensors["input_offset"])
        if len(codes) != n:
            codes = rearrange([codes << 4 >> 4, codes >> 4], "half n k -> (n half) k")
        scale, zero = (base.spread_rows(tensors[f"weight_{s}"], n) for s in ("scale", "offset"))
        weight = QuantWeight(scheme.coding.pack(codes), scale, None, scheme, k)
        return base.with_any_zero_points(weight, zero)

    def folded_bias(self, tensors: Tensors) -> Tensor | None:
        """`quant_bias` holds it in steps of `deq_scale`, less what the input's offset adds."""
        if "quant_bias" not in tensors:
            return None
        added = tensors["weight"].sum(1, dtype=torch.int32) * tensors["input_offset"].double()
        steps = tensors["quant_bias"] + added
        rounding = 0.5 + added.abs() * torch.finfo(torch.float32).eps  # all a zero bias can leave
        return (steps * _output_scale(tensors) * (steps.abs() > rounding).any()).float()

    def count(self, stored: Stored, scheme: Scheme) -> int:
        packed = scheme.bits == 4 and _packed(stored)
        return math.prod(stored.shape("weight")) * (2 if packed else 1)
