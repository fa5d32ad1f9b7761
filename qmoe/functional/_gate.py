"""The gates of a dense SwiGLU network and of a shared expert.

They are a kernel so that a whole decoder layer can be replayed.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import silu

from qmoe._runtime.checks import FLOATS, check, check_rows
from qmoe._runtime.memory import new_result
from qmoe.functional._op import define_op
from qmoe.kernels import ops


def gate(x: Tensor, by: Tensor, per_row: bool) -> Tensor:
    """``x * silu(by)``, or if `per_row` ``x * sigmoid(by)`` with `by` of shape ``[..., 1]``."""
    return _op(_Arguments(x, by, per_row))


class _Arguments(NamedTuple):
    x: Tensor
    by: Tensor
    per_row: bool


def _outputs(a: _Arguments) -> Tensor:
    shape = check_rows("x", a.x)
    check("gate", a.by, (*shape[:-1], 1) if a.per_row else shape, FLOATS, a.x.device)
    return new_result(a.x, shape)


def _definition(a: _Arguments) -> Tensor:
    return a.x.float() * (a.by.float().sigmoid() if a.per_row else silu(a.by.float()))


_op = define_op(
    "gate",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=lambda out, a: ops.gate(out, a.x, a.by, a.per_row),
)
