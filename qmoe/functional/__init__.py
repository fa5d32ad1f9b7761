"""The ops under the layers, each usable on its own.

Conventions: weights are ``[..., N, K]``, as a float tensor or a `QuantWeight`; scales are dequant
scales (``real = code * scale``); a group list holds the *ends* of the groups, with no leading zero.
Activations may be fp32, bf16 or fp16, and the arithmetic is fp32 or exact integers.
"""

from qmoe.functional._attention import cached_rotary_attention, rotary_attention
from qmoe.functional._embedding import embedding
from qmoe.functional._experts import experts
from qmoe.functional._linear import grouped_linear, linear
from qmoe.functional._norm import rms_norm
from qmoe.functional._quantize import quantize_activations
from qmoe.functional._round import quantize_weight
from qmoe.functional._route import route
from qmoe.functional._sort import sort_by_expert, unsort_and_mix
from qmoe.functional._swiglu import swiglu, swiglu_quant

__all__ = [
    "cached_rotary_attention",
    "embedding",
    "experts",
    "grouped_linear",
    "linear",
    "quantize_activations",
    "quantize_weight",
    "rms_norm",
    "rotary_attention",
    "route",
    "sort_by_expert",
    "swiglu",
    "swiglu_quant",
    "unsort_and_mix",
]
