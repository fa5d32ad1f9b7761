"""Sparse attention in which one layer's indexer picks the keys for the next few layers too."""

from __future__ import annotations

from torch import Tensor

from qmoe.cache import LayerCache
from qmoe.layers._indexer_attention import QuantIndexerAttention
from qmoe.layers._latent_attention import Context, LatentAttention, Lengths


class KeyChoice:
    """Carries an indexer's positions, ``[B, S, top_k]``, through one call of a run of layers."""

    positions: Tensor | None = None


class LeadingIndexerAttention(QuantIndexerAttention):
    """A `QuantIndexerAttention` that leaves the keys it picked in `choice`."""

    def forward(
        self,
        x: Tensor,
        cache: LayerCache | None = None,
        lengths: Lengths = None,
        choice: KeyChoice | None = None,
    ) -> Tensor:
        def choose(x: Tensor, q_latent: Tensor, context: Context) -> tuple[Tensor, int]:
            positions, keys_per_index = self._choose(x, q_latent, context)
            if choice is not None:
                choice.positions = positions
            return positions, keys_per_index

        return self._attend(x, cache, lengths, choose)


class SharedIndexerAttention(LatentAttention):
    """Latent attention over the keys in `choice`. It has no indexer, and caches no keys for one."""

    def forward(
        self,
        x: Tensor,
        cache: LayerCache | None = None,
        lengths: Lengths = None,
        choice: KeyChoice | None = None,
    ) -> Tensor:
        if choice is None or (positions := choice.positions) is None:
            raise ValueError(
                "this layer attends to the keys that an earlier layer's indexer picks, so it "
                "cannot be called alone; call the whole model"
            )
        return self._attend(x, cache, lengths, lambda *_: (positions, 1))
