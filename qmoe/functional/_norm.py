"""RMS normalization."""

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._weights import check_width
from qmoe.kernels import ops


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """``x / sqrt(mean(x^2) + eps) * weight`` over the last dimension, computed in fp32."""
    check_width(x, weight)
    return _op(x, weight, eps)


def _outputs(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    shape = check_rows("x", x)
    check("weight", weight, (shape[-1],), FLOATS, x.device)
    return new_result(x, shape)


def _definition(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


_op = define_op(
    "rms_norm",
    "Tensor x, Tensor weight, float eps",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.rms_norm,
)
