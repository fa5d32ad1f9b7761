"""Finding out, by evaluating it, whether a gate is a SwiGLU that the fused pass computes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qmoe.functional import NO_CLAMP, SwiGLUClamp, swiglu

Gate = Callable[[Tensor, Tensor], Tensor]
_FAR = 1e9  # beyond any limit, and any activation


def swiglu_form(gate: Gate, width: int) -> SwiGLUClamp | None:
    """The clamp with which `swiglu` is ``gate(u, v)``: `NO_CLAMP` if plain, and None if none is."""
    if _agrees(gate, width, NO_CLAMP):
        return NO_CLAMP
    clamp = _fitted(gate, width)
    return clamp if clamp and _agrees(gate, width, clamp) else None


def _fitted(gate: Gate, width: int) -> SwiGLUClamp | None:
    """Solve ``gate(u, v) = u * sigmoid(alpha * u) * (clip(v) + bias)`` from three values of `v`."""
    u = 0.5
    v = torch.tensor([0, u, _FAR], dtype=torch.float64, device="cpu")[:, None].repeat(1, width)
    at_zero, near, far = gate(torch.full_like(v, u), v)[:, 0].double()
    slope = (near - at_zero) / u
    found = (far - at_zero) / slope, (slope / u).logit() / u, at_zero / slope
    limit, alpha, bias = (float(f"{float(value):.6g}") for value in found)
    if not (limit > 0 and math.isfinite(alpha + bias)):
        return None
    return SwiGLUClamp(math.inf if limit >= _FAR else limit, alpha, bias)


def _agrees(gate: Gate, width: int, clamp: SwiGLUClamp) -> bool:
    random = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, math.log10(_FAR), 45, dtype=torch.float32, device="cpu")[:, None]
    u, v = torch.randn(2, len(sizes), width, generator=random, dtype=torch.float32, device="cpu")
    # Each operand is also large while the other is small, so no clamp hides behind another.
    u, v = torch.cat([u * sizes, u * sizes, u]), torch.cat([v * sizes, v, v * sizes])
    expected, found = swiglu(torch.cat([u, v], -1), clamp=clamp), gate(u, v)
    return found.shape == expected.shape and torch.allclose(found.float(), expected, 2e-5, 1e-9)
