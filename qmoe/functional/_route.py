"""Choosing each token's experts."""

import torch
from torch import Tensor

from qmoe.functional._checks import check_rank, check_rows
from qmoe.functional._op import define_op
from qmoe.functional._weights import check_weight, check_width, flatten, project
from qmoe.kernels.cpu import _matmuls as ops


def route(
    x: Tensor, weight: Tensor, top_k: int, *, renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    """The `top_k` largest entries of ``softmax(x @ weight.T)``, computed in fp32.

    Args:
        x: ``[..., H]``.
        weight: ``[E, H]``.
        renormalize: scale the chosen weights to sum to 1, which equals a softmax over them alone.

    Returns:
        int64 expert ids and fp32 weights, both ``[..., top_k]``: best first, and of equal logits
        the lower id first.
    """
    check_width(x, weight)
    mixing, ids = _op(x, weight, top_k, renormalize)
    return ids, mixing


def _outputs(x: Tensor, weight: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    *rows, hidden = check_rows("x", x)
    count = check_rank("weight", weight, "E", "H")[0]
    check_weight("weight", flatten(weight), (count,), hidden, x.device)
    if not 1 <= top_k <= count:
        raise ValueError(f"top_k: expected 1 to {count}, the number of experts, got {top_k}")
    shape = (*rows, top_k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int64)


def _definition(x: Tensor, weight: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    logits, ids = project(x, weight).sort(dim=-1, descending=True, stable=True)
    mixing = (logits[..., :top_k] if renormalize else logits).softmax(-1)
    return mixing[..., :top_k], ids[..., :top_k]


_op = define_op(
    "route",
    "Tensor x, Tensor weight, SymInt top_k, bool renormalize",
    returns="(Tensor, Tensor)",
    outputs=_outputs,
    definition=_definition,
    kernel=ops.route,
)
