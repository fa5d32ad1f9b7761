"""The ops under the layers, each usable on its own.

Conventions: weights are ``[..., N, K]``, as a float tensor or a `QuantWeight`; scales are dequant
scales (``real = code * scale``); a group list holds the *ends* of the groups, with no leading zero.
Activations may be fp32, bf16 or fp16, and the arithmetic is fp32 or exact integers. The exception
is bf16 on a GPU, whose matmuls round their operands to bf16.
"""

from qmoe.functional._attention import cached_rotary_attention, rotary_attention
from qmoe.functional._conv import causal_conv
from qmoe.functional._embedding import embedding
from qmoe.functional._experts import experts
from qmoe.functional._gate import gate
from qmoe.functional._grouped import grouped_linear
from qmoe.functional._indexer import lightning_indexer
from qmoe.functional._linear import linear
from qmoe.functional._losses import load_balancing_loss, router_z_loss
from qmoe.functional._norm import rms_norm
from qmoe.functional._outer import add_grouped_outer_, grouped_outer
from qmoe.functional._paging import write_paged
from qmoe.functional._quantize import quantize_activations
from qmoe.functional._round import quantize_weight
from qmoe.functional._route import route
from qmoe.functional._scan import gated_delta_rule, mamba2_scan
from qmoe.functional._sort import sort_by_expert, unsort_and_mix
from qmoe.functional._sparse_attention import SparseAttentionResult, sparse_attention
from qmoe.functional._swiglu import SwiGLUClamp, swiglu, swiglu_quant
from qmoe.kernels import StateSlots

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.formats import Weight
from qmoe.functional import _ascend as ascend
from qmoe.functional import _ascend_dtypes as ascend_dtypes
from qmoe.functional._activation import EXPERT_ACTIVATIONS, activate, check_activation
from qmoe.functional._activation import FUNCTIONS as ACTIVATION_FUNCTIONS
from qmoe.functional._ascend_dtypes import HIFLOAT8
from qmoe.functional._attention import NO_CACHE_GRADIENT, paged_rotary_attention
from qmoe.functional._checks import (
    check_expert_ids,
    check_groups,
    check_indices,
    group_slices,
    picks_as_rows,
)
from qmoe.functional._dispatch import place_picks, spread_tokens
from qmoe.functional._input_map import split_map
from qmoe.functional._int8_cache import CACHE_DTYPES, cached_width, from_cached, to_cached
from qmoe.functional._microscale import ROUNDINGS, Minifloat, encode_minifloat, microscale
from qmoe.functional._op import kernel_of
from qmoe.functional._outer import divert_weight_gradient
from qmoe.functional._paging import UNASSIGNED, CacheFullError, reserve_blocks
from qmoe.functional._pick import PickRule, pick_experts
from qmoe.functional._quantize import saturate_int8, scale_to_fit
from qmoe.functional._refusal import without_gradient
from qmoe.functional._residual import add_scaled
from qmoe.functional._round import check_data_free, quantize_gate_up
from qmoe.functional._route import Rule
from qmoe.functional._scan import check_dt_limit
from qmoe.functional._sliced import sliced_linear
from qmoe.functional._slots import NO_STATE_GRADIENT
from qmoe.functional._sort import mix_rows
from qmoe.functional._stepwise import dtype_between_steps, sort_run_and_mix, stepwise_experts
from qmoe.functional._swiglu import NO_CLAMP, check_form, gate_first, quantize_fused, swiglu_fused
from qmoe.functional._weights import as_stack
from qmoe.kernels import ACTIVATIONS, SCORINGS

__all__ = [
    "SparseAttentionResult",
    "StateSlots",
    "SwiGLUClamp",
    "add_grouped_outer_",
    "cached_rotary_attention",
    "causal_conv",
    "embedding",
    "experts",
    "gate",
    "gated_delta_rule",
    "grouped_linear",
    "grouped_outer",
    "lightning_indexer",
    "linear",
    "load_balancing_loss",
    "mamba2_scan",
    "quantize_activations",
    "quantize_weight",
    "rms_norm",
    "rotary_attention",
    "route",
    "router_z_loss",
    "sort_by_expert",
    "sparse_attention",
    "swiglu",
    "swiglu_quant",
    "unsort_and_mix",
    "write_paged",
]
