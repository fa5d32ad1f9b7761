"""Weights as ops see them: a flat run of arguments, whether they are quantized or not."""

import torch
from torch import Tensor

from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight, layout, per_channel, shifted_codes
from qmoe.functional._checks import FLOATS, check
from qmoe.functional._quantize import round_activations
from qmoe.kernels.cpu._ops import FlatWeight

Weight = Tensor | QuantWeight


def weight_schema(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_scale, Tensor? {name}_offset, str {name}_scheme"


def flatten(weight: Weight) -> FlatWeight:
    if isinstance(weight, QuantWeight):
        return weight.codes, weight.scale, weight.offset, weight.scheme.name
    return weight, None, None, ""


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
    codes, scale, offset, scheme = weight
    return codes if scale is None else QuantWeight(codes, scale, offset, Scheme.parse(scheme), k)


def check_weight(
    name: str, weight: FlatWeight, rows: tuple[int, ...], k: int, device: torch.device
) -> None:
    """Check a weight that should stand for ``[*rows, k]``."""
    codes, scale, offset, scheme = weight
    if k <= 0 or 0 in rows:
        raise ValueError(f"{name}: expected no empty dimension, got {[*rows, k]}")
    if not scheme and scale is None and offset is None:
        return check(name, codes, (*rows, k), FLOATS, device)
    if scale is None:
        raise ValueError(f"{name} scale: expected a tensor, since the weight is quantized")
    dtype, width, groups = layout(Scheme.parse(scheme), k)
    check(name, codes, (*rows, width), (dtype,), device)
    check(f"{name} scale", scale, (*rows, groups), FLOATS, device)
    if offset is not None:
        check(f"{name} offset", offset, (*rows, groups), FLOATS, device)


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
    return (q * per_channel(weight, weight.scale)).to(rounding).float()


def project(x: Tensor, weight: Weight, rounding: torch.dtype = torch.float32) -> Tensor:
    """The definition of a matmul: ``x @ W.T`` in fp32, `x` rounded first if the scheme asks."""
    x = x.float()
    if isinstance(weight, QuantWeight) and weight.scheme.activations == "int8":
        x = round_activations(x, weight.scheme.per_token)
    return x @ as_float(weight, rounding).T
