"""RMS normalization."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.functional._weights import check_width
from qmoe.kernels import ops


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """``x / sqrt(mean(x^2) + eps) * weight`` over the last dimension, computed in fp32."""
    return _op(_Arguments(x, weight, eps))


class _Arguments(NamedTuple):
    x: Tensor
    weight: Tensor
    eps: float


def _outputs(a: _Arguments) -> Tensor:
    width, shape = check_width(a.x, a.weight), check_rows("x", a.x)
    check("weight", a.weight, (width,), FLOATS, a.x.device)
    return new_result(a.x, shape)


def _definition(a: _Arguments) -> Tensor:
    x = a.x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + a.eps) * a.weight


_op = define_op(
    "rms_norm",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.rms_norm(out, a.x, a.weight, a.eps),
)
