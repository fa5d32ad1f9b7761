"""The gates of a dense SwiGLU network and of a shared expert.

They are a kernel so that a whole decoder layer can be replayed.
"""

from torch import Tensor
from torch.nn.functional import silu

from qmoe._runtime.checks import FLOATS, check, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.kernels import ops


def _outputs(x: Tensor, by: Tensor, per_row: bool) -> Tensor:
    shape = check_rows("x", x)
    check("gate", by, (*shape[:-1], 1) if per_row else shape, FLOATS, x.device)
    return new_result(x, shape)


def _definition(x: Tensor, by: Tensor, per_row: bool) -> Tensor:
    return x.float() * (by.float().sigmoid() if per_row else silu(by.float()))


gate = define_op(
    "gate",
    "Tensor x, Tensor by, bool per_row",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.gate,
)
