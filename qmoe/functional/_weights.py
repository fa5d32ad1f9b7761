"""Checking a weight, float or quantized, and the definition of a product with it."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check
from qmoe.formats import (
    QuantWeight,
    Weight,
    channel_scales,
    in_features,
    layout,
    map_tensors,
    maps_input,
    packing_of,
    shifted_codes,
)
from qmoe.functional._fp8 import round_fp8
from qmoe.functional._quantize import round_activations

_NO_INPUT_MAP = {"order": False, "input_scale": False, "input_offset": False}


def check_width(x: Tensor, weight: Weight) -> int:
    """Check an input ``[..., K]`` against the weight, and return `K`."""
    k = in_features(weight)
    if not x.ndim or x.shape[-1] != k:
        raise ValueError(f"x: expected shape [..., {k}] to match the weight, got {list(x.shape)}")
    return k


def check_weight(
    name: str,
    weight: Weight,
    rows: tuple[int, ...],
    device: torch.device,
    any_packing: bool = False,
) -> None:
    """Check a weight that should stand for ``[*rows, K]``, and have no input map.

    Args:
        any_packing: the op can read words that are packed along the outputs.
    """
    k = in_features(weight)
    if k <= 0 or 0 in rows:
        raise ValueError(f"{name}: expected no empty dimension, got {[*rows, k]}")
    if not isinstance(weight, QuantWeight):
        return check(name, weight, (*rows, k), FLOATS, device)
    scheme, coding = weight.scheme, weight.scheme.coding
    if maps_input(weight):
        raise ValueError(f"{name}: {scheme} serves linear layers and experts only")
    needed = {"scale": True, "row_scale": bool(coding.row_scale)} | (
        {} if coding.integer else {"offset": False}
    )
    for field, wanted in (needed | _NO_INPUT_MAP).items():
        if (getattr(weight, field) is not None) != wanted:
            raise ValueError(
                f"{name} {field}: expected {'a tensor' if wanted else 'None'} with {scheme} codes"
            )

    dtype, width, groups = layout(scheme, k)
    shape = (*rows, width)
    if coding.word_element and (packing := packing_of(weight.codes, k)) != "bytes":
        if packing == "words along N" and any_packing and scheme.activations == "float":
            dtype, shape = torch.int32, (*rows[:-1], rows[-1] // 8, k)
        elif k % 8 == 0:
            dtype, shape = torch.int32, (*rows, k // 8)
    check(name, weight.codes, shape, (dtype,), device)
    scale_dtypes = (coding.scale_dtype,) if coding.fixed_scales else FLOATS
    check(f"{name} scale", weight.scale, (*rows, groups), scale_dtypes, device)
    check(f"{name} offset", weight.offset, (*rows, groups), (*FLOATS, torch.int8), device)
    if coding.row_scale:
        check(f"{name} row_scale", weight.row_scale, (*rows, 1), (coding.row_scale,), device)


def as_stack(weight: Weight, count: int = 1) -> Weight:
    """A matrix without an input map as `count` of them, each with its share of the rows."""
    if isinstance(weight, QuantWeight):
        return map_tensors(weight, lambda tensor: tensor.unflatten(0, (count, -1)))
    return weight.unflatten(0, (count, -1))


def unstack(weight: Weight) -> list[Weight]:
    """The matrices of a stack."""
    if isinstance(weight, QuantWeight):
        return [weight.select(i) for i in range(len(weight.codes))]
    return list(weight.unbind())


def as_float(weight: Weight, rounding: torch.dtype = torch.float32) -> Tensor:
    """W in fp32. A 16-bit `rounding` follows Ascend, which rounds fp16 twice and bf16 once."""
    if not isinstance(weight, QuantWeight):
        return weight.to(rounding).float()
    q = shifted_codes(weight)
    if rounding == torch.float16:
        q = q.half().float()
    return (q * channel_scales(weight)).to(rounding).float()


def rounded_input(x: Tensor, weight: Weight) -> Tensor:
    """`x` in fp32 as the weight meets it: rounded to int8 or FP8 if its scheme asks."""
    if isinstance(weight, QuantWeight) and weight.scheme.activations == "int8":
        return round_activations(x.float(), weight.scheme.per_token)
    if isinstance(weight, QuantWeight) and weight.scheme.activations == "fp8":
        return round_fp8(x.float())
    return x.float()


def project(x: Tensor, weight: Weight, rounding: torch.dtype = torch.float32) -> Tensor:
    """The definition of a matmul: ``x @ W.T`` in fp32."""
    return rounded_input(x, weight) @ as_float(weight, rounding).T
