"""How PEFT flattens the factors of a stack of experts into two matrices."""

from einops import rearrange
from torch import Tensor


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
