"""nn.Modules that own parameters and call `qmoe.functional`."""

from qmoe.cache import KVCache, LayerCache, PagedKVCache, PagedLayerCache
from qmoe.functional import CacheFullError, SwiGLUClamp
from qmoe.layers._attention import RotaryAttention
from qmoe.layers._conv import CausalConv1d, ShortConv
from qmoe.layers._delta_net import GatedDeltaNet
from qmoe.layers._embedding import QuantEmbedding
from qmoe.layers._experts import GroupedExperts, QuantGroupedExperts
from qmoe.layers._grouped_linear import QuantGroupedLinear
from qmoe.layers._indexer_attention import QuantIndexerAttention
from qmoe.layers._latent_attention import LatentAttention
from qmoe.layers._latent_config import IndexerAttentionConfig, LatentAttentionConfig
from qmoe.layers._linear import Linear, LinearWeightQuant
from qmoe.layers._lora import LoRAExperts, LoRALinear
from qmoe.layers._mamba import Mamba2
from qmoe.layers._mlp import MLP, SwiGLUMLP
from qmoe.layers._moe import LatentMoEBlock, MoEBlock, TopKRouter
from qmoe.layers._norm import RMSNorm
from qmoe.layers._offloaded import OffloadedExperts
from qmoe.layers._placement import offload_experts
from qmoe.layers._rope import LinearScaling, Llama3Scaling, ProportionalScaling, YaRN
from qmoe.layers._swiglu import SwiGLUQuant

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.layers._base import ExactModule, QuantModule, as_parameters, copy_bias
from qmoe.layers._experts import Adapter, Experts
from qmoe.layers._hooks import has_hooks
from qmoe.layers._indexer import LightningIndexer
from qmoe.layers._lora import (
    LoRA,
    add_grouped_low_rank,
    add_low_rank,
    check_lora_options,
    expert_projections,
)
from qmoe.layers._lora_router import LoRARouter
from qmoe.layers._members import reset_submodules
from qmoe.layers._offloaded import input_device, plain_class
from qmoe.layers._placement import budget_for
from qmoe.layers._replace import pretrained_models, replace_modules
from qmoe.layers._rope import RopeScaling
from qmoe.layers._rope_config import read_rope, split_rotary_factor, write_rope
from qmoe.layers._shared_indexer import KeyChoice, LeadingIndexerAttention, SharedIndexerAttention
from qmoe.layers._stepwise_experts import QuantStepwiseExperts

__all__ = [
    "MLP",
    "CacheFullError",
    "CausalConv1d",
    "GatedDeltaNet",
    "GroupedExperts",
    "IndexerAttentionConfig",
    "KVCache",
    "LatentAttention",
    "LatentAttentionConfig",
    "LatentMoEBlock",
    "LayerCache",
    "Linear",
    "LinearScaling",
    "LinearWeightQuant",
    "Llama3Scaling",
    "LoRAExperts",
    "LoRALinear",
    "Mamba2",
    "MoEBlock",
    "OffloadedExperts",
    "PagedKVCache",
    "PagedLayerCache",
    "ProportionalScaling",
    "QuantEmbedding",
    "QuantGroupedExperts",
    "QuantGroupedLinear",
    "QuantIndexerAttention",
    "RMSNorm",
    "RotaryAttention",
    "ShortConv",
    "SwiGLUClamp",
    "SwiGLUMLP",
    "SwiGLUQuant",
    "TopKRouter",
    "YaRN",
    "offload_experts",
]
