"""The residual connection. It is a kernel so that a whole decoder layer can be replayed."""

from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.kernels import ops


def _outputs(x: Tensor | None, y: Tensor, alpha: float) -> Tensor:
    like = y if x is None else x
    check_dtype("x", like.dtype, FLOATS)
    check("y", y, like.shape, FLOATS, like.device)
    return new_result(like, like.shape)


def _definition(x: Tensor | None, y: Tensor, alpha: float) -> Tensor:
    return alpha * y.float() if x is None else x.float() + alpha * y.float()


add_scaled = define_op(
    "add_scaled",
    "Tensor? x, Tensor y, float alpha",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.add_scaled,
)
