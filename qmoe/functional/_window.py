"""Products with a run of a weight's rows, from either side, on float activations.

They carry gradients back through a packed weight, and give latent attention the halves of a head.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, INDICES, check, check_rank
from qmoe._runtime.memory import new_result
from qmoe.formats import out_features
from qmoe.functional._checks import group_slices
from qmoe.functional._op import define_op
from qmoe.functional._weights import as_float, check_weight, unflatten, unstack, weight_schema
from qmoe.kernels import FlatWeight, ops


def window_product(
    x: Tensor,
    group_list: Tensor | None,
    weight: FlatWeight,
    k: int,
    window: tuple[int, int] | None = None,
    *,
    transposed: bool,
    rounding: torch.dtype = torch.float32,
) -> Tensor:
    """fp32 ``x @ V.T``, or ``x @ V`` if `transposed`, with ``V = W[g, first : first + count]``.

    Args:
        weight: ``[G, N, k]``.
        window: ``(first, count)``; all rows by default.
    """
    first, count = window or (0, out_features(weight[0], k))
    return _op(x, group_list, k, first, count, transposed, rounding, *weight)


def _outputs(x: Tensor, ends: Tensor | None, k: int, first: int, count: int, *rest: Any) -> Tensor:
    transposed, _, *weight = rest
    groups, n = check_rank("weight", weight[0], "G", "N", "K")[0], out_features(weight[0], k)
    if not 0 <= first < first + count <= n:
        raise ValueError(f"weight: expected at least {first + count} rows, got {n}")
    stack = (1 if ends is None else groups, n)
    check_weight("weight", tuple(weight), stack, k, x.device, any_packing=count == n)
    check("group_list", ends, (groups,), INDICES, x.device)
    rows = check_rank("x", x, "M", "K")[0]
    check("x", x, (rows, count if transposed else k), FLOATS, x.device)
    return new_result(x, (rows, k if transposed else count), torch.float32)


def _definition(
    x: Tensor, ends: Tensor | None, k: int, first: int, count: int, *rest: Any
) -> Tensor:
    transposed, rounding, *weight = rest
    y = x.new_zeros((len(x), k if transposed else count), dtype=torch.float32)
    matrices = unstack(unflatten(tuple(weight), k))
    for matrix, rows in zip(matrices, group_slices(ends, len(x)), strict=True):
        part = as_float(matrix, rounding)[first : first + count]
        y[rows] = x[rows].float() @ (part if transposed else part.T)
    return y


def _kernel(out: Tensor, x: Tensor, ends: Tensor | None, k: int, *rest: Any) -> None:
    first, count, transposed, rounding, *weight = rest
    ops.window_product(out, x, ends, tuple(weight), k, (first, count), transposed, rounding)


def _gradient(grad: Tensor, wanted: Sequence[int], x: Tensor, *rest: Any) -> dict[int, Tensor]:
    return {0: _op(grad, *rest[:4], not rest[4], *rest[5:])} if 0 in wanted else {}


_op = define_op(
    "window_product",
    "Tensor x, Tensor? group_list, SymInt k, SymInt first, SymInt count, bool transposed, "
    f"ScalarType rounding, {weight_schema('weight')}",
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    gradient=_gradient,
)
