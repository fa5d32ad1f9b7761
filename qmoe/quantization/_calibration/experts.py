"""Calibrating a layer's experts, each on the tokens that it received."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.memory import release_holes
from qmoe.formats import QuantWeight, Scheme, compensate, copy_into
from qmoe.functional import activate, gate
from qmoe.quantization._activations import Activation
from qmoe.quantization._calibration.data import FEWEST_TOKENS
from qmoe.quantization._calibration.inputs import Inputs, RoutedInputs
from qmoe.quantization._calibration.smoothing import smoothing_scales
from qmoe.quantization._experts import activation_of, biases_of
from qmoe.quantization._matrices import blank, laid_out, matrices, rounded

_BATCH = 1 << 22  # weights of the experts that are rounded together, which shares Python's cost


class FittedExperts(NamedTuple):
    """A layer's experts after calibration.

    Attributes:
        tokens: how many each expert received.
        smooth_scales: ``[E, I]``, which multiply the activation's result, or None.
    """

    weights: list[QuantWeight]
    tokens: list[int]
    smooth_scales: Tensor | None


def fit_experts(
    layer: nn.Module,
    schemes: list[Scheme],
    routed: RoutedInputs,
    columns: Tensor | None,
    smooth: bool,
) -> FittedExperts:
    """Round each expert to suit its tokens, with a scheme for each projection.

    `columns` smooth the layer's own input.
    """
    names = matrices(layer)
    stacks = [laid_out(layer, name, getattr(layer, name).detach()) for name in names]
    results = list(map(blank, names, stacks, schemes))
    bias, activation = biases_of(layer)[0], activation_of(layer)
    between = function_of(layer, activation)
    (count, hidden, inner), device = stacks[1].shape, stacks[1].device
    # A bias on the rows that are scaled would have to be scaled too.
    degree = _degree_in_up(activation) if smooth and bias is None else None
    tokens, smooth_scales = [], torch.ones(count, inner, dtype=torch.float32, device=device)

    def prepared(e: int) -> tuple[list[Tensor], list[Tensor]]:
        """An expert's two smoothed weights, and their Hessians."""
        first, down = (stack[e].to(torch.float32, copy=True) for stack in stacks)
        outer, middle = Inputs(hidden, device), Inputs(inner, device)
        for x, shares in routed.of_expert(e):
            outer.add(x, shares)
            h = functional.linear(x, first, None if bias is None else bias[e].float())
            middle.add(between(h), shares)
        tokens.append(outer.tokens)
        scales = None
        if degree and outer.tokens >= FEWEST_TOKENS:
            scales = smoothing_scales(middle, [(down, schemes[1])])
        if scales is not None:
            first[-inner:] /= (scales if degree == 1 else scales.sqrt())[:, None]
            down *= scales
            smooth_scales[e] = 1 / scales
        if columns is not None:
            first *= columns
        return [first, down], [outer.hessian(columns), middle.hessian(scales)]

    def round_together(batch: slice) -> None:
        weights, hessians = zip(*map(prepared, range(count)[batch]), strict=True)
        starved = [i for i, n in enumerate(tokens[batch]) if n < FEWEST_TOKENS]
        for which, (name, result) in enumerate(zip(names, results, strict=True)):
            release_holes()
            stack = torch.stack([pair[which] for pair in weights])
            target, data_free = result.select(batch), rounded(name, stack, schemes[which])
            copy_into(target, data_free)
            if len(starved) < len(stack):
                compensate(target, stack, torch.stack([pair[which] for pair in hessians]))
            for i in starved:
                copy_into(target.select(i), data_free.select(i))

    step = max(1, _BATCH // stacks[0][0].numel())
    for start in range(0, count, step):
        round_together(slice(start, min(start + step, count)))
        release_holes()
    return FittedExperts(results, tokens, smooth_scales if (smooth_scales != 1).any() else None)


def _degree_in_up(activation: Activation | None) -> int | None:
    """The `d` for which a factor `c` on up's rows multiplies the result by ``c ** d``, if any."""
    if activation is None or activation.clamp is not None:
        return None
    if activation.gated:
        return 1
    return 2 if activation.name == "relu2" else None


def function_of(layer: Any, activation: Activation | None) -> Callable[[Tensor], Tensor]:
    """What lies between the two projections."""
    if activation is None:
        return layer._apply_gate if layer.has_gate else layer.act_fn
    if activation == Activation("silu", gated=True):
        return _swiglu
    return lambda h: activate(h, *activation)


def _swiglu(h: Tensor) -> Tensor:
    """On the kernel, whose result does not depend on the number of threads."""
    by, up = h.chunk(2, dim=-1)
    return gate(up, by, "silu")
