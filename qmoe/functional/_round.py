"""Quantizing a weight."""

import contextlib

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS
from qmoe.formats import QuantWeight, Scheme, restacked, round_into, row_scales
from qmoe.kernels import BadValueError, get_backend, ops


@torch.no_grad()
def quantize_weight(weight: Tensor, scheme: str | Scheme) -> QuantWeight:
    """Round a float ``[..., N, K]`` weight. One on the meta device gives an empty result there."""
    scheme = Scheme.parse(scheme)
    if not weight.is_floating_point() or weight.ndim < 2 or not weight.numel():
        raise ValueError(
            f"weight: expected floats of shape [..., N, K], got {weight.dtype} {list(weight.shape)}"
        )
    check_data_free(scheme)
    result = QuantWeight.zeros(weight.shape, scheme, weight.device)
    plain = type(weight.data) is Tensor and weight.is_cpu and not weight.is_neg()
    compiled = scheme.coding.levels or (scheme.coding.integer and not scheme.offsets)
    if plain and weight.dtype in FLOATS and compiled and get_backend() != "torch":
        if result.row_scale is not None:
            result.row_scale.copy_(row_scales(weight, scheme))
        with contextlib.suppress(BadValueError):  # the definition will say what is wrong
            ops.round_weight(result, weight)
            return result
    if not weight.is_meta:
        round_into(result, weight)
    return result


def check_data_free(scheme: Scheme) -> None:
    if scheme.static or scheme.ordered:
        raise ValueError(
            f"scheme: {scheme} needs calibration data of a kind that qmoe does not gather, so only "
            "a checkpoint can bring it"
        )


def quantize_gate_up(weight: Tensor, scheme: str | Scheme) -> QuantWeight:
    """``[E, 2I, H]``. No square of fp8 may straddle gate and up, since files hold them apart."""
    if not Scheme.parse(scheme).coding.square_groups:
        return quantize_weight(weight, scheme)
    return restacked(quantize_weight(weight.unflatten(1, (2, -1)), scheme), len(weight))
