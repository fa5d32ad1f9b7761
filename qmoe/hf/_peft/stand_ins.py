"""Float look-alikes of packed layers, which PEFT sees while it places its adapters.

PEFT finds its targets by their classes and their parameters' names, and derives the keys and the
config that it saves from what it found. Showing it the float model's structure makes all of that
the same as on the float model, without a copy of its rules.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from qmoe.layers import (
    LinearWeightQuant,
    QuantEmbedding,
    QuantGroupedExperts,
    QuantStepwiseExperts,
    copy_bias,
    input_device,
)

PackedExperts = QuantGroupedExperts | QuantStepwiseExperts
Packed = LinearWeightQuant | QuantEmbedding | PackedExperts


class StandIn(nn.Module):
    """A module with the float weights' names and shapes, in no memory. It is never called."""

    packed: Any

    def _stand_for(self, packed: nn.Module, dtype: torch.dtype, **holders: Any) -> None:
        vars(self)["packed"] = packed  # not a child, or PEFT would find it
        self.training = packed.training
        for name, holder in holders.items():
            weight = holder.quant_weight
            zero = torch.zeros((), dtype=dtype, device=input_device(packed))
            self.register_parameter(name, nn.Parameter(zero.expand(weight.shape), False))

    def _with_float_weight(self, layer: nn.Module) -> nn.Module:
        weight = self.packed.quant_weight.dequantize(self.get_parameter("weight").dtype)
        layer.weight = nn.Parameter(weight)
        return layer.train(self.training)


class LinearStandIn(StandIn, nn.Linear):
    def __init__(self, packed: LinearWeightQuant, dtype: torch.dtype) -> None:
        super().__init__(packed.in_features, packed.out_features, bias=False, device="meta")
        self._stand_for(packed, dtype, weight=packed)
        self.register_parameter("bias", packed.bias)  # the same one, which PEFT may unfreeze

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """The trainable copy that `modules_to_save` makes: the layer in float."""
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        if (bias := copy_bias(self.bias)) is not None:
            layer.bias = nn.Parameter(bias)
        return self._with_float_weight(layer)


class EmbeddingStandIn(StandIn, nn.Embedding):
    def __init__(self, packed: QuantEmbedding, dtype: torch.dtype) -> None:
        super().__init__(packed.num_embeddings, packed.embedding_dim, device="meta")
        self._stand_for(packed, dtype, weight=packed)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """As for a linear layer."""
        layer = nn.Embedding(self.num_embeddings, self.embedding_dim, device="meta")
        return self._with_float_weight(layer)


class ExpertsStandIn(StandIn):
    def __init__(self, packed: PackedExperts, dtype: torch.dtype) -> None:
        super().__init__()
        self._stand_for(packed, dtype, **{n: getattr(packed, n) for n in packed.projections})


def packed_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those of `model`, by name."""
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Packed)}


@contextlib.contextmanager
def standing_in(model: nn.Module) -> Iterator[None]:
    """Replace the packed layers by stand-ins, and put them back wherever those have ended up."""
    dtype = getattr(model, "dtype", torch.get_default_dtype())
    stand_ins = {layer: _stand_in(layer, dtype) for layer in packed_layers(model).values()}
    _swap(model, stand_ins)
    try:
        yield
    finally:
        _swap(model, {stand_in: layer for layer, stand_in in stand_ins.items()})


def _stand_in(layer: Any, dtype: torch.dtype) -> nn.Module:
    if isinstance(layer, LinearWeightQuant):
        return LinearStandIn(layer, dtype)
    return (EmbeddingStandIn if isinstance(layer, QuantEmbedding) else ExpertsStandIn)(layer, dtype)


def _swap(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
