"""Finding out, by evaluating it, whether the fused pass computes an expert's activation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe.functional import EXPERT_ACTIVATIONS, SwiGLUClamp, activate

Gate = Callable[[Tensor, Tensor], Tensor]
_FAR = 1e9  # beyond any limit, and any activation


class Activation(NamedTuple):
    """What lies between an expert's projections, as the arguments of `activate`."""

    name: str
    gated: bool
    clamp: SwiGLUClamp | None = None


def recognize(gate: Gate, width: int, gated: bool) -> Activation | None:
    """The activation that equals ``gate(u, v)``, if there is one. Ungated, that ignores `v`."""
    for name in EXPERT_ACTIVATIONS:
        if _agrees(gate, width, plain := Activation(name, gated)):
            return plain
    if gated and (clamp := _fit_clamp(gate, width)):
        clamped = Activation("silu", True, clamp)
        return clamped if _agrees(gate, width, clamped) else None
    return None


def _fit_clamp(gate: Gate, width: int) -> SwiGLUClamp | None:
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


def _agrees(gate: Gate, width: int, activation: Activation) -> bool:
    random = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-2, math.log10(_FAR), 45, dtype=torch.float32, device="cpu")[:, None]
    u, v = torch.randn(2, len(sizes), width, generator=random, dtype=torch.float32, device="cpu")
    # Each operand is also large while the other is small, so no clamp hides behind another.
    u, v = torch.cat([u * sizes, u * sizes, u]), torch.cat([v * sizes, v, v * sizes])
    expected = activate(torch.cat([u, v], -1) if activation.gated else u, *activation)
    found, allowed = gate(u, v), 2e-5 * expected.abs() + 1e-9
    if activation.name.startswith("gelu"):
        # Below zero, 1 + erf or 1 + tanh cancels, and spellings of it differ by fp32's last bits.
        allowed += 5e-7 * u.abs().clamp(max=10) * (v.abs() if activation.gated else 1)
    return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())
