"""nn.Modules that own parameters and call `qmoe.functional`."""

from qmoe.layers._attention import RotaryAttention
from qmoe.layers._cache import KVCache, LayerCache
from qmoe.layers._embedding import QuantEmbedding
from qmoe.layers._experts import GroupedExperts, QuantGroupedExperts
from qmoe.layers._grouped_linear import QuantGroupedLinear
from qmoe.layers._linear import Linear, LinearWeightQuant
from qmoe.layers._moe import MoEBlock, SwiGLUMLP, TopKRouter
from qmoe.layers._norm import RMSNorm
from qmoe.layers._swiglu import SwiGLUQuant

__all__ = [
    "GroupedExperts",
    "KVCache",
    "LayerCache",
    "Linear",
    "LinearWeightQuant",
    "MoEBlock",
    "QuantEmbedding",
    "QuantGroupedExperts",
    "QuantGroupedLinear",
    "RMSNorm",
    "RotaryAttention",
    "SwiGLUMLP",
    "SwiGLUQuant",
    "TopKRouter",
]
