"""A quantized embedding table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check_dtype, check_positive
from qmoe._runtime.memory import Device
from qmoe.formats import QuantWeight, Scheme, maps_input
from qmoe.functional import quantize_weight
from qmoe.layers._base import QuantModule, check_quant_weight
from qmoe.layers._hooks import warn_if_customized
from qmoe.layers._linear import LinearWeightQuant


class QuantEmbedding(QuantModule):
    """An `nn.Embedding` whose table stays quantized, and can serve as the output head too.

    Attributes:
        dtype: of the vectors it returns. It follows ``.to(dtype)``.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        scheme: str | Scheme = "w8a8",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_positive(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.dtype = dtype or torch.get_default_dtype()
        self._set_weight(QuantWeight.zeros((num_embeddings, embedding_dim), scheme, device))

    @classmethod
    def from_float(cls, embedding: nn.Embedding, scheme: str | Scheme = "w8a8") -> QuantEmbedding:
        """A quantized copy of `embedding`."""
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(f"embedding: expected an nn.Embedding, got {type(embedding).__name__}")
        if embedding.max_norm is not None:
            raise ValueError("embedding: expected no max_norm, which rewrites the table as it runs")
        warn_if_customized("embedding", embedding, nn.Embedding)
        weight = embedding.weight
        return cls.from_quant_weight(quantize_weight(weight, scheme), weight.dtype)

    @classmethod
    def from_quant_weight(
        cls, weight: QuantWeight, dtype: torch.dtype | None = None
    ) -> QuantEmbedding:
        """A layer that shares the tensors of `weight`, ``[V, H]``, and returns `dtype`."""
        count, width = check_quant_weight("weight", weight, "V", "H")
        if maps_input(weight):
            raise ValueError(f"weight: {weight.scheme} serves linear layers and experts only")
        if dtype is not None:
            check_dtype("dtype", dtype, (*FLOATS, torch.float64))
        layer = cls(count, width, scheme=weight.scheme, device="meta", dtype=dtype)
        layer._set_weight(weight)
        return layer

    def tied_head(self) -> LinearWeightQuant:
        """An output head, ``[..., H]`` -> ``[..., V]``, on this layer's own parameters."""
        return LinearWeightQuant.from_quant_weight(self.quant_weight)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Token ids ``[...]`` -> ``[..., H]``."""
        return functional.embedding(input_ids, self.quant_weight, dtype=self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(self.weight.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, scheme={self.scheme}"
