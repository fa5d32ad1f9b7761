"""The decoder that checkpoints load into, and text generation."""

from qmoe.models._config import (
    AttentionConfig,
    DecoderConfig,
    DeltaNetConfig,
    LayerConfig,
    Mamba2Config,
    ShortConvConfig,
)
from qmoe.models._decoder import Decoder
from qmoe.models._generation import GenerationStep, generate

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.models._arguments import check_tokens, token_list
from qmoe.models._decoder import can_add_bias, part_of
from qmoe.models._families import FAMILIES, family_of
from qmoe.models._family import Family
from qmoe.models._layer import DecoderLayer, ParallelBlock
from qmoe.models._layout import is_recurrent, layout
from qmoe.models._processors import RepetitionPenalty
from qmoe.models._relay import Relay
from qmoe.models._renamed import warn_of_renamed
from qmoe.models._sampling import Sampler, check_logits

__all__ = [
    "AttentionConfig",
    "Decoder",
    "DecoderConfig",
    "DeltaNetConfig",
    "GenerationStep",
    "LayerConfig",
    "Mamba2Config",
    "ShortConvConfig",
    "generate",
]
