"""PEFT's LoRA layers, around packed ones. They are built around stand-ins.

PEFT recognizes its layers by their classes' names, so these have the names of their bases.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import embedding

from qmoe.hf._peft.stand_ins import EmbeddingStandIn, ExpertsStandIn, LinearStandIn
from qmoe.layers import Adapter, add_low_rank, input_device
from qmoe.lora import add_peft_low_rank, experts_from_peft

# A matrix's name in the base layer, and A, B and the scaling of an update to it.
Update = tuple[str, Tensor, Tensor, float]


def refuse_to_merge(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError(
        "merge: PEFT cannot add an adapter to weights that qmoe packed, and plain rounding would "
        "lose much of it. Use qmoe.merge_lora"
    )


class OnPacked:
    """What the three layers change in PEFT's."""

    merge = refuse_to_merge

    def _move_adapter_to_device_of_base_layer(
        self: Any, adapter_name: str, device: torch.device | None = None
    ) -> None:
        lora.LoraLayer._move_adapter_to_device_of_base_layer(self, adapter_name, device)

    def _get_base_layer_device_and_dtype(self, base: nn.Module) -> tuple[torch.device, Any]:
        """The adapters follow a stand-in's dtype, but never that of codes, which may be fp8."""
        weight = next(base.parameters())
        return input_device(base), weight.dtype if weight.itemsize > 1 else None

    def _acting(self: Any, factors: Any) -> list[str]:
        """The names of the adapters that act now."""
        return [] if self.disable_adapters else [n for n in self.active_adapters if n in factors]


class Linear(OnPacked, lora.Linear):  # type: ignore[misc]
    """Adapters on a `LinearWeightQuant`."""

    def low_rank_updates(self) -> Iterator[Update]:
        """Those that act now, with A ``[r, K]`` and B ``[N, r]``."""
        for name in self._acting(self.lora_A):
            yield "weight", self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name]

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        if kwargs:  # a batch whose rows have different adapters
            return super().forward(x, **kwargs)
        y = self.base_layer(x)
        for name in self._acting(self.lora_A):
            a, b, scaling = self.lora_A[name], self.lora_B[name], self.scaling[name]
            y = add_low_rank(y, self.lora_dropout[name](x), a.weight, b.weight, scaling)
            if b.bias is not None:
                y = (y + scaling * b.bias).to(y.dtype)
        return y


class Embedding(OnPacked, lora.Embedding):  # type: ignore[misc]
    """Adapters on a `QuantEmbedding`."""

    def low_rank_updates(self) -> Iterator[Update]:
        """Those that act now on the table ``[V, H]``, with A ``[r, H]`` and B ``[V, r]``."""
        for name in self._acting(self.lora_embedding_A):
            a, b = self.lora_embedding_B[name].T, self.lora_embedding_A[name].T
            yield "weight", a, b, self.scaling[name]

    def _embed(self, input: Tensor, weight: Tensor, **_: Any) -> Tensor:
        """PEFT's reads options that only an `nn.Embedding` has."""
        return embedding(input, weight)


class ParamWrapper(OnPacked, lora.ParamWrapper):  # type: ignore[misc]
    """Adapters on one projection of packed experts. That of the other may be its `base_layer`.

    PEFT's own adds a dense update to the weights for each call. This one acts on the tokens' rows,
    between the experts' steps.
    """

    def low_rank_updates(self) -> Iterator[Update]:
        """Those that act now, with A ``[E, r, K]`` and B ``[E, N, r]`` in the base's row order."""
        for name in self._acting(self.lora_A):
            a, b = self.lora_A[name].weight, self.lora_B[name].weight
            a, b = experts_from_peft(a, b, self.num_experts, self._is_interleaved())
            yield self.parameter_name, a, b, self.scaling[name]

    def _is_interleaved(self) -> bool:
        alternate = getattr(self.get_base_layer(), "was_interleaved", False)
        return alternate and self.parameter_name == "gate_up_proj"

    def forward(
        self, x: Tensor, *routing: Tensor, adapter: Adapter | None = None, **kwargs: Any
    ) -> Tensor:
        self._check_forward_args(x, *routing, **kwargs)
        names, interleaved = self._acting(self.lora_A), self._is_interleaved()

        def adapt(projection: str, rows: Tensor, ends: Tensor, y: Tensor) -> Tensor:
            for name in names if projection == self.parameter_name else ():
                a, b = self.lora_A[name].weight, self.lora_B[name].weight
                y = add_peft_low_rank(y, rows, ends, a, b, self.scaling[name], interleaved)
            return y if adapter is None else adapter(projection, rows, ends, y)

        return self.base_layer(x, *routing, adapter=adapt if names else adapter, **kwargs)


LAYERS = {LinearStandIn: Linear, EmbeddingStandIn: Embedding, ExpertsStandIn: ParamWrapper}
