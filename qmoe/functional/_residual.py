"""The residual connection. It is a kernel so that a whole decoder layer can be replayed."""

from typing import NamedTuple

from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.kernels import ops


def add_scaled(x: Tensor | None, y: Tensor, alpha: float) -> Tensor:
    """``x + alpha * y``, computed in fp32, in the dtype of `x`; without `x`, ``alpha * y``."""
    return _op(_Arguments(x, y, alpha))


class _Arguments(NamedTuple):
    x: Tensor | None
    y: Tensor
    alpha: float


def _outputs(a: _Arguments) -> Tensor:
    like = a.y if a.x is None else a.x
    check_dtype("x", like.dtype, FLOATS)
    check("y", a.y, like.shape, FLOATS, like.device)
    return new_result(like, like.shape)


def _definition(a: _Arguments) -> Tensor:
    return a.alpha * a.y.float() if a.x is None else a.x.float() + a.alpha * a.y.float()


_op = define_op(
    "add_scaled",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.add_scaled(out, a.x, a.y, a.alpha),
)
