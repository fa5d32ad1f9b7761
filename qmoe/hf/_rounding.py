"""Quantizing a float checkpoint inside transformers' loader, one tensor at a time."""

import contextlib
from collections import Counter
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from qmoe.formats import QuantWeight
from qmoe.hf._reading import stand_in
from qmoe.quantization import Plan, laid_out, matrices, planned_layers, rounded, scheme_of


class RoundOnArrival(ConversionOps):  # type: ignore[misc]
    """The step of transformers' loader that rounds each matrix as it is read.

    Attributes:
        pending: the names of the matrices that are still to come.
        ready: the rounded weights, by their stand-ins.
    """

    def __init__(self, model: Any, plan: Plan) -> None:
        self.plan = plan
        self.ready: dict[Tensor, QuantWeight] = {}
        # Tied weights wait until the end: transformers compares them, and one may stay in float.
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
        layers = planned_layers(plan.schemes)
        names = {f"{n}.{m}" for n in layers for m in matrices(model.get_submodule(n))}
        self.pending = {name for name in names - tied if uses[model.get_parameter(name)] == 1}

    def convert(self, tensors: dict[str, Any], *, model: nn.Module, **_: Any) -> dict[str, Any]:
        return {
            name: self._round(model, name, value[0] if isinstance(value, list) else value)
            if name in self.pending
            else value
            for name, value in tensors.items()
        }

    def _round(self, model: nn.Module, name: str, weight: Tensor) -> Tensor:
        """A bad weight is passed on, since an error from here would lose its message."""
        self.pending.remove(name)  # transformers checks the shapes of all but pending ones
        path, _, matrix = name.rpartition(".")
        layer = model.get_submodule(path)
        if weight.shape == getattr(layer, matrix).shape:
            with contextlib.suppress(ValueError):
                scheme = scheme_of(self.plan.schemes, path, matrix)
                result = rounded(matrix, laid_out(layer, matrix, weight), scheme)
                weight = stand_in(weight.shape, weight.dtype, weight.device)
                self.ready[weight] = result
        return weight
