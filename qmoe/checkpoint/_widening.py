"""Bringing experts that were coded in different ways to one scheme, without changing a weight."""

import math
from dataclasses import replace

import torch

from qmoe.checkpoint._readers.base import with_zero_points
from qmoe.formats import QuantWeight, Scheme, decode_e8m0, layout

# The coding that has every code of another: E2M1's values are among those of E4M3.
_WIDER = {"int4": "int8", "mxfp4": "fp8", "nvfp4": "fp8"}


def common_scheme(a: Scheme, b: Scheme) -> Scheme | None:
    """The narrowest that holds weights of both exactly, if any. It has the extras of `a`."""
    if (a.activations, a.per_token, a.static) != (b.activations, b.per_token, b.static):
        return None
    if a.weights != b.weights:
        if a.activations == "int8" and not (a.coding.integer and b.coding.integer):
            return None  # fp8 does not meet them
        a, b = _in_8_bits(a), _in_8_bits(b)
    if a.weights != b.weights:
        return None
    return replace(
        a,
        group_size=math.gcd(a.group_size, b.group_size),  # 0, for whole rows, yields to any size
        scale_dtype=torch.promote_types(a.scale_dtype, b.scale_dtype),
    )


def _in_8_bits(scheme: Scheme) -> Scheme:
    weights = _WIDER.get(scheme.weights, scheme.weights)
    dtype = torch.float32 if scheme.coding.fixed_scales else scheme.scale_dtype
    return replace(scheme, weights=weights, scale_dtype=dtype)


def widened(weight: QuantWeight, common: Scheme) -> QuantWeight:
    """The same ``[n, k]`` weights in a `common_scheme`. They keep their offsets and their order."""
    codes, scale, offset, old, k, row_scale = weight[:6]
    if (old.weights, old.group_size, old.scale_dtype) == (
        (common.weights, common.group_size, common.scale_dtype)
    ):
        return weight
    if old.weights != common.weights:
        codes = old.coding.decode(old.coding.unpack(codes, k)).to(common.coding.storage)
        scale = decode_e8m0(scale) if scale.dtype == torch.uint8 else scale.float()
        scale = scale if row_scale is None else scale * row_scale
    sources = torch.arange(layout(common, k)[2]) * common.group_size // (old.group_size or k)
    weight = weight._replace(
        codes=codes,
        scale=scale[:, sources].to(common.scale_dtype),
        row_scale=None,
        scheme=replace(common, offsets=False, ordered=old.ordered),
    )
    return weight if offset is None else with_zero_points(weight, -offset[:, sources].float())
