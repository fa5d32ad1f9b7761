"""The residual connection. It is a kernel so that a whole decoder layer can be replayed."""

from torch import Tensor

from qmoe.formats._memory import new_result
from qmoe.functional._checks import FLOATS, check, check_dtype
from qmoe.functional._op import define_op
from qmoe.kernels.cpu import _ops as ops


def _outputs(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    check_dtype("x", x.dtype, FLOATS)
    check("y", y, x.shape, FLOATS, x.device)
    return new_result(x, x.shape)


def _definition(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    return x.float() + alpha * y.float()


add_scaled = define_op(
    "add_scaled",
    "Tensor x, Tensor y, float alpha",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.add_scaled,
)
