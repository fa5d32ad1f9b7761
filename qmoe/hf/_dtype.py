"""The dtype of a transformers model whose first float parameter may be a scale or a code."""

import torch
from torch import nn

from qmoe.layers import QuantEmbedding, QuantModule


def first_dtype(model: nn.Module) -> torch.dtype | None:
    """transformers' rule, by the dtypes that the model would have in float."""
    for layer in model.modules():
        if isinstance(layer, QuantEmbedding):
            return layer.dtype
        for name, parameter in layer.named_parameters(recurse=False):
            exact = isinstance(layer, QuantModule) and name in layer._exact
            if parameter.is_floating_point() and not exact:
                return parameter.dtype
    return None


def activation_dtype(model: nn.Module) -> torch.dtype | None:
    """That of the embedding, since what comes first may be a norm that is kept in fp32."""
    tables = (m for m in model.modules() if isinstance(m, QuantEmbedding | nn.Embedding))
    return first_dtype(next(tables, model))
