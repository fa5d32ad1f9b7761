"""Weights as ops see them: a flat run of arguments, whether they are quantized or not."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check
from qmoe.formats import (
    QuantWeight,
    Scheme,
    channel_scales,
    layout,
    maps_input,
    packed_along_outputs,
    shifted_codes,
)
from qmoe.functional._quantize import round_activations
from qmoe.kernels import FlatWeight

Weight = Tensor | QuantWeight


def weight_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_scale, Tensor? {name}_offset, str {name}_scheme"


def flatten(weight: Weight) -> FlatWeight:
    if not isinstance(weight, QuantWeight):
        return weight, None, None, ""
    if maps_input(weight):
        raise ValueError(f"weight: {weight.scheme} serves linear layers and experts only")
    third = weight.row_scale if weight.scheme.weights == "nvfp4" else weight.offset
    return weight.codes, weight.scale, third, weight.scheme.name


def in_features(weight: Weight) -> int:
    if isinstance(weight, QuantWeight):
        return weight.in_features
    return weight.shape[-1] if weight.ndim else 0


def check_width(x: Tensor, weight: Weight) -> None:
    """Ops take K from the input, and packed codes alone cannot tell an odd K from the next."""
    k = in_features(weight)
    if not x.ndim or x.shape[-1] != k:
        raise ValueError(f"x: expected shape [..., {k}] to match the weight, got {list(x.shape)}")


def unflatten(weight: FlatWeight, k: int) -> Weight:
    codes, scale, third, name = weight
    if scale is None:
        return codes
    if (scheme := Scheme.parse(name)).weights == "nvfp4":
        return QuantWeight(codes, scale, None, scheme, k, row_scale=third)
    return QuantWeight(codes, scale, third, scheme, k)


def check_weight(
    name: str,
    weight: FlatWeight,
    rows: tuple[int, ...],
    k: int,
    device: torch.device,
    any_packing: bool = False,
) -> None:
    """Check a weight that should stand for ``[*rows, k]``.

    Args:
        any_packing: the op can read words that are packed along the outputs.
    """
    codes, scale, offset, scheme = weight
    if k <= 0 or 0 in rows:
        raise ValueError(f"{name}: expected no empty dimension, got {[*rows, k]}")
    if not scheme and scale is None and offset is None:
        return check(name, codes, (*rows, k), FLOATS, device)
    if scale is None:
        raise ValueError(f"{name} scale: expected a tensor, since the weight is quantized")
    coding = Scheme.parse(scheme)
    dtype, width, groups = layout(coding, k)
    shape = (*rows, width)
    if codes.dtype == torch.int32 and coding.bits == 4:
        if any_packing and packed_along_outputs(codes, k) and coding.activations == "float":
            dtype, shape = torch.int32, (*rows[:-1], rows[-1] // 8, k)
        elif k % 8 == 0:
            dtype, shape = torch.int32, (*rows, k // 8)
    check(name, codes, shape, (dtype,), device)
    scale_dtypes = FLOATS if coding.scale_dtype in FLOATS else (coding.scale_dtype,)
    check(f"{name} scale", scale, (*rows, groups), scale_dtypes, device)
    if coding.weights == "nvfp4":
        if offset is None:
            raise ValueError(f"{name} row_scale: expected a tensor with nvfp4 codes")
        check(f"{name} row_scale", offset, (*rows, 1), (torch.float32,), device)
    elif offset is not None:
        if coding.weights not in ("int8", "int4"):
            raise ValueError(f"{name} offset: expected None with {coding.weights} codes")
        check(f"{name} offset", offset, (*rows, groups), (*FLOATS, torch.int8), device)


def as_stack(weight: FlatWeight, count: int = 1) -> FlatWeight:
    """A matrix as `count` of them, each with its share of the rows."""
    codes, scale, offset = (t if t is None else t.unflatten(0, (count, -1)) for t in weight[:3])
    assert codes is not None
    return codes, scale, offset, weight[3]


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
    """`x` in fp32 as the weight meets it: rounded to int8 if its scheme asks."""
    if isinstance(weight, QuantWeight) and weight.scheme.activations == "int8":
        return round_activations(x.float(), weight.scheme.per_token)
    return x.float()


def project(x: Tensor, weight: Weight, rounding: torch.dtype = torch.float32) -> Tensor:
    """The definition of a matmul: ``x @ W.T`` in fp32."""
    return rounded_input(x, weight) @ as_float(weight, rounding).T
