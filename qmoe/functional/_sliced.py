"""Products with a slice of a weight's rows, from either side, on float activations.

They carry gradients back through a packed weight, and give latent attention the halves of a head.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_rank
from qmoe._runtime.memory import new_result
from qmoe.formats import Weight, codes_of, in_features
from qmoe.functional._checks import group_slices
from qmoe.functional._op import Gradients, define_op
from qmoe.functional._probes import ends_like, like, rows_like, small, weight_like
from qmoe.functional._weights import (
    as_float,
    check_weight,
    unstack,
)
from qmoe.kernels import ops


def sliced_linear(
    x: Tensor,
    weight: Weight,
    group_list: Tensor | None,
    rows: tuple[int, int] | None = None,
    *,
    transposed: bool,
    rounding: torch.dtype = torch.float32,
) -> Tensor:
    """fp32 ``x @ V.T``, or ``x @ V`` if `transposed`, with ``V = W[g, first : first + count]``.

    Args:
        weight: ``[G, N, K]``.
        rows: ``(first, count)``; all by default.
    """
    first, count = rows or (0, weight.shape[-2])
    return _op(_Arguments(x, weight, group_list, first, count, transposed, rounding))


class _Arguments(NamedTuple):
    x: Tensor
    weight: Weight
    group_list: Tensor | None
    first: int
    length: int
    transposed: bool
    rounding: torch.dtype


def _outputs(a: _Arguments) -> Tensor:
    check_rank("weight", codes_of(a.weight), "G", "N", "K")
    (groups, n, k), device = a.weight.shape, a.x.device
    if not 0 <= a.first < a.first + a.length <= n:
        raise ValueError(f"weight: expected at least {a.first + a.length} rows, got {n}")
    stack = (1 if a.group_list is None else groups, n)
    check_weight("weight", a.weight, stack, device, any_packing=a.length == n)
    check("group_list", a.group_list, (groups,), INDICES, device)
    rows = check_rank("x", a.x, "M", "K")[0]
    check("x", a.x, (rows, a.length if a.transposed else k), FLOATS, device)
    return new_result(a.x, (rows, k if a.transposed else a.length), torch.float32)


def _definition(a: _Arguments) -> Tensor:
    width = in_features(a.weight) if a.transposed else a.length
    y = a.x.new_zeros((len(a.x), width), dtype=torch.float32)
    for matrix, rows in zip(unstack(a.weight), group_slices(a.group_list, len(a.x)), strict=True):
        part = as_float(matrix, a.rounding)[a.first : a.first + a.length]
        y[rows] = a.x[rows].float() @ (part if a.transposed else part.T)
    return y


def _kernel(out: Tensor, a: _Arguments) -> None:
    rows = a.first, a.length
    ops.sliced_linear(out, a.x, a.weight, a.group_list, rows, a.transposed, a.rounding)


def _probe(a: _Arguments) -> _Arguments:
    groups, (first, length, k) = (
        a.weight.shape[0],
        (small(a.first), small(a.length), small(a.weight.shape[2], a.weight)),
    )
    rows = groups * rows_like(len(a.x), groups)
    return a._replace(
        x=like(a.x, rows, length if a.transposed else k),
        weight=weight_like(a.weight, groups, first + length, k),
        group_list=ends_like(a.group_list, rows),
        first=first,
        length=length,
    )


def _gradient(grad: Tensor, wanted: Collection[str], a: _Arguments) -> Gradients:
    return {"x": _op(a._replace(x=grad, transposed=not a.transposed))} if "x" in wanted else {}


_op = define_op(
    "sliced_linear",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    probe=_probe,
    gradient=_gradient,
)
