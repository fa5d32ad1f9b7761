"""How PEFT flattens the factors of a stack of experts into two matrices."""

import torch
from einops import rearrange
from torch import Tensor

from qmoe import functional
from qmoe.layers import add_grouped_low_rank

# Up to here, a product with all experts' B costs less than a copy of it in the other layout.
_FEW_ROWS = 32


def experts_from_peft(
    a: Tensor, b: Tensor, num_experts: int, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """PEFT's ``[E * r, K]`` and ``[N, r * E]`` -> ``[E, r, K]`` and ``[E, N, r]``.

    PEFT's layout is the same whether or not the model stores its experts transposed.

    Args:
        interleaved: whether gate and up alternate in PEFT's N. In the result the gate is first.
    """
    b = rearrange(b, "(n parts) (r e) -> e (parts n) r", e=num_experts, parts=1 + interleaved)
    return rearrange(a, "(e r) k -> e r k", e=num_experts), b.contiguous()


def experts_to_peft(a: Tensor, b: Tensor, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """The inverse of `experts_from_peft`."""
    b = rearrange(b, "e (parts n) r -> (n parts) (r e)", parts=1 + interleaved)
    return rearrange(a, "e r k -> (e r) k"), b.contiguous()


def add_peft_low_rank(
    y: Tensor, rows: Tensor, ends: Tensor, a: Tensor, b: Tensor, scaling: float, interleaved: bool
) -> Tensor:
    """`add_grouped_low_rank` for factors in PEFT's layout.

    A few rows, as in decoding, meet B where it lies, with zeros for the other experts' columns.
    """
    count = len(ends)
    if len(rows) > _FEW_ROWS:
        factors = experts_from_peft(a, b, count, interleaved)
        return add_grouped_low_rank(y, rows, ends, *factors, scaling)
    low = functional.grouped_linear(rows, a.unflatten(0, (count, -1)), ends) * scaling
    row = torch.arange(len(rows), dtype=ends.dtype, device=ends.device)
    expert = torch.searchsorted(ends, row, right=True)
    is_own = expert[:, None, None] == torch.arange(count, device=ends.device)
    update = functional.linear((low[..., None] * is_own).flatten(1), b)
    return y + (rearrange(update, "m (n two) -> m (two n)", two=2) if interleaved else update)
