"""What a decoder's layers hand to each other besides the residual stream."""

from collections.abc import Callable

from torch import Tensor

from qmoe.cache import LayerCache
from qmoe.layers import KeyChoice
from qmoe.models._config import DecoderConfig


class Relay:
    """One pass of one input through a decoder's layers, which it must be given in order."""

    def __init__(self, config: DecoderConfig) -> None:
        self._sharing = config.shared_indexer_layers
        self._choice: KeyChoice | None = None

    def call(
        self, index: int, layer: Callable[..., Tensor], x: Tensor, cache: LayerCache | None = None
    ) -> Tensor:
        if index not in self._sharing:
            # A new one for each run of layers, so that a layer which is computed again in the
            # backward pass finds the same keys.
            self._choice = KeyChoice() if index + 1 in self._sharing else None
        return layer(x, cache) if self._choice is None else layer(x, cache, self._choice)
