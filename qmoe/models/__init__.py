"""The decoder that checkpoints load into, and text generation."""

from qmoe.models._config import DecoderConfig
from qmoe.models._decoder import Decoder
from qmoe.models._generation import generate

__all__ = ["Decoder", "DecoderConfig", "generate"]
