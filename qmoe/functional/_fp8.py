"""Dynamic FP8 quantization of activations.

The GPU's matmuls do it themselves. Elsewhere it is a step of its own, before a float product.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.checks import check_rows
from qmoe._runtime.devices import on_gpu
from qmoe._runtime.memory import new_result
from qmoe.formats import CODINGS, FP8_BLOCK, FP8_MAX, QuantWeight, Weight
from qmoe.functional._op import define_op
from qmoe.functional._quantize import scale_to_fit


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes ``[..., K]`` of fp32 `x`, and their scales ``[..., ceil(K / 128)]``.

    It is `quantize_rows` on each run of 128 channels, with 448 as the largest code.
    """
    k = x.shape[-1]
    runs = pad(x, (0, -k % FP8_BLOCK)).unflatten(-1, (-1, FP8_BLOCK))
    values, scale = scale_to_fit(runs, FP8_MAX)
    return CODINGS["fp8"].encode(values).flatten(-2)[..., :k], scale


def round_fp8(x: Tensor) -> Tensor:
    """What is left of fp32 `x` after quantizing it. Gradients pass straight through."""
    codes, scale = quantize_fp8(x.detach())
    scale = scale.repeat_interleave(FP8_BLOCK, -1)[..., : x.shape[-1]]
    return codes.float() * scale + (x - x.detach())


def rounds_apart(weight: Weight, device: torch.device) -> bool:
    """Whether it wants FP8 activations on a device whose matmuls do not make them."""
    wanted = isinstance(weight, QuantWeight) and weight.scheme.activations == "fp8"
    return wanted and not on_gpu(device)


def round_apart(x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """`x` rounded, in fp32, and the weight as it meets that."""
    assert isinstance(weight, QuantWeight)
    return _op(_Arguments(x)), weight._replace(scheme=replace(weight.scheme, activations="float"))


class _Arguments(NamedTuple):
    x: Tensor


def _outputs(a: _Arguments) -> Tensor:
    return new_result(a.x, check_rows("x", a.x), torch.float32)


# An op, so that a compiler cannot move a value across a tie by rewriting the arithmetic.
_op = define_op(
    "round_fp8",
    _Arguments,
    outputs=_outputs,
    definition=lambda a: round_fp8(a.x.float()),
    gradient=lambda grad, wanted, a: {"x": grad.clone()},
)
