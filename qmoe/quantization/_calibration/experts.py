"""Calibrating a layer's experts, each on the tokens that it received."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe.formats import QuantWeight, Scheme, compensate, copy_into
from qmoe.functional import NO_CLAMP, gate
from qmoe.layers import Experts
from qmoe.quantization._calibration.data import FEWEST_TOKENS
from qmoe.quantization._calibration.inputs import Inputs, RoutedInputs
from qmoe.quantization._calibration.smoothing import smoothing_scales
from qmoe.quantization._hf_experts import biases_in_qmoe_layout, fused_form
from qmoe.quantization._matrices import blank, laid_out, matrices, rounded

_BATCH = 1 << 22  # weights of the experts that are rounded together, which shares Python's cost


class FittedExperts(NamedTuple):
    """Attributes:
    tokens: how many each expert received.
    smooth_scales: ``[E, I]``, which multiply SwiGLU's result, or None.
    """

    weights: list[QuantWeight]
    tokens: list[int]
    smooth_scales: Tensor | None


def fit_experts(
    layer: nn.Module, scheme: Scheme, routed: RoutedInputs, columns: Tensor | None, smooth: bool
) -> FittedExperts:
    """`columns` are the smoothing scales of the layer's own input."""
    names = matrices(layer)
    stacks = [laid_out(layer, name, getattr(layer, name).detach()) for name in names]
    results = [blank(name, stack, scheme) for name, stack in zip(names, stacks, strict=True)]
    bias, activation = _inner_steps(layer)
    (count, hidden, inner), device = stacks[1].shape, stacks[1].device
    # Only then does a factor on the up projection's rows pass through the gate unchanged.
    smooth = smooth and activation is _swiglu and bias is None
    tokens, smooth_scales = [], torch.ones(count, inner, dtype=torch.float32, device=device)

    def prepared(e: int) -> tuple[list[Tensor], list[Tensor]]:
        """An expert's two smoothed weights, and their Hessians."""
        first, down = (stack[e].to(torch.float32, copy=True) for stack in stacks)
        outer, middle = Inputs(hidden, device), Inputs(inner, device)
        for x, shares in routed.of_expert(e):
            outer.add(x, shares)
            both = functional.linear(x, first, None if bias is None else bias[e].float())
            middle.add(activation(both), shares)
        tokens.append(outer.tokens)
        scales = None
        if smooth and outer.tokens >= FEWEST_TOKENS:
            scales = smoothing_scales(middle, [(down, scheme)], exact=False)
        if scales is not None:
            first[inner:] /= scales[:, None]
            down *= scales
            smooth_scales[e] = 1 / scales
        if columns is not None:
            first *= columns
        return [first, down], [outer.hessian(columns), middle.hessian(scales)]

    step = max(1, _BATCH // stacks[0][0].numel())
    for start in range(0, count, step):
        batch = slice(start, min(start + step, count))
        weights, hessians = zip(*map(prepared, range(count)[batch]), strict=True)
        starved = [i for i, n in enumerate(tokens[batch]) if n < FEWEST_TOKENS]
        for which, (name, result) in enumerate(zip(names, results, strict=True)):
            stack = torch.stack([pair[which] for pair in weights])
            target, data_free = result.select(batch), rounded(name, stack, scheme)
            copy_into(target, data_free)
            if len(starved) < len(stack):
                compensate(target, stack, torch.stack([pair[which] for pair in hessians]))
            for i in starved:
                copy_into(target.select(i), data_free.select(i))
    return FittedExperts(results, tokens, smooth_scales if (smooth_scales != 1).any() else None)


def _swiglu(both: Tensor) -> Tensor:
    """On the kernel, whose result does not depend on the number of threads."""
    by, up = both.chunk(2, dim=-1)
    return gate(up, by, False)


def _inner_steps(layer: Any) -> tuple[Tensor | None, Callable[[Tensor], Tensor]]:
    """The first projection's bias, and what lies between that and the second."""
    if isinstance(layer, Experts):
        bias, clamp = layer._biases()[0], layer.clamp or NO_CLAMP
    else:
        bias, form = biases_in_qmoe_layout(layer)[0], fused_form(layer)
        if form is None:
            return bias, layer._apply_gate if layer.has_gate else layer.act_fn
        clamp = form
    return bias, _swiglu if clamp == NO_CLAMP else functools.partial(functional.swiglu, clamp=clamp)
