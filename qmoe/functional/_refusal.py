"""Making a backward pass raise. Merely detaching would let it carry on with half a gradient."""

from typing import Any

import torch
from torch import Tensor


def without_gradient(out: Tensor, reason: str, *sources: Tensor) -> Tensor:
    """`out`, which depends on `sources` in a way that autograd cannot follow."""
    sources = tuple(source for source in sources if source.requires_grad)
    if not (sources and torch.is_grad_enabled()):
        return out.detach()
    return _Refuse.apply(out.detach(), reason, *sources)


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, reason: str, *sources: Tensor) -> Tensor:
        ctx.reason, ctx.shapes = reason, [source.shape for source in sources]
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.qmoe.refuse_gradient(grads[0], ctx.reason)
        return None, None, *(never.expand(shape) for shape in ctx.shapes)


def _raise(grad: Tensor, reason: str) -> Tensor:
    raise RuntimeError(reason)


# An op, because a compiler traces the backward pass in advance: this raises only when it is run.
_LIBRARY = torch.library.Library("qmoe", "FRAGMENT")
_LIBRARY.define("refuse_gradient(Tensor grad, str reason) -> Tensor")
_LIBRARY.impl("refuse_gradient", _raise, "CompositeExplicitAutograd")
torch.library.register_fake(
    "qmoe::refuse_gradient", lambda grad, _: grad.new_empty(()), lib=_LIBRARY
)
