"""Ascend's operators under their own names and conventions, as adapters over `qmoe.functional`.

Weights are ``[K, N]`` here, and a group list holds ends unless its function says counts.
"""

from typing import TYPE_CHECKING

from qmoe.layers import LinearWeightQuant
from qmoe.npu._attention import npu_quant_lightning_indexer, npu_sparse_flash_attention
from qmoe.npu._dense_matmul import npu_quant_matmul
from qmoe.npu._dtypes import (
    bfloat16,
    float4_e1m2fn_x2,
    float4_e2m1fn_x2,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    hifloat8,
    int4,
    int8,
    int32,
    int64,
    uint8,
)
from qmoe.npu._gate_up import npu_grouped_matmul_swiglu_quant, npu_grouped_matmul_swiglu_quant_v2
from qmoe.npu._gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from qmoe.npu._grouped_matmul import npu_grouped_matmul
from qmoe.npu._mixing import npu_moe_finalize_routing, npu_moe_token_unpermute
from qmoe.npu._packing import (
    Format,
    npu_convert_weight_to_int4pack,
    npu_format_cast,
    npu_trans_quant_param,
)
from qmoe.npu._quant_matmul import (
    npu_quant_gmm,
    npu_quant_gmm_v2,
    npu_weight_quant_batchmatmul,
    npu_weight_quant_gmm,
    npu_weight_quant_gmm_v2,
)
from qmoe.npu._quantize import (
    npu_dequant_swiglu_quant,
    npu_dynamic_mx_quant,
    npu_dynamic_quant,
    npu_swiglu_quant,
)
from qmoe.npu._routing import (
    npu_moe_compute_expert_tokens,
    npu_moe_init_routing,
    npu_moe_init_routing_v2,
    npu_moe_token_permute,
)
from qmoe.npu._swiglu import npu_clipped_swiglu, npu_swiglu
from qmoe.npu._training import (
    npu_gmm,
    npu_gmm_v2,
    npu_grouped_matmul_add,
    npu_grouped_matmul_add_,
    npu_groupmatmul_add_fp32,
)

__all__ = [
    "Format",
    "LinearWeightQuant",
    "bfloat16",
    "float4_e1m2fn_x2",
    "float4_e2m1fn_x2",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "hifloat8",
    "int4",
    "int8",
    "int32",
    "int64",
    "npu_clipped_swiglu",
    "npu_convert_weight_to_int4pack",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_mx_quant",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_gmm",
    "npu_gmm_v2",
    "npu_grouped_matmul",
    "npu_grouped_matmul_add",
    "npu_grouped_matmul_add_",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_groupmatmul_add_fp32",
    "npu_moe_compute_expert_tokens",
    "npu_moe_finalize_routing",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_moe_init_routing",
    "npu_moe_init_routing_v2",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_quant_gmm",
    "npu_quant_gmm_v2",
    "npu_quant_lightning_indexer",
    "npu_quant_matmul",
    "npu_sparse_flash_attention",
    "npu_swiglu",
    "npu_swiglu_quant",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
    "npu_weight_quant_gmm",
    "npu_weight_quant_gmm_v2",
    "uint8",
]

if not TYPE_CHECKING:  # a type checker would take every name for granted

    def __getattr__(name: str) -> object:
        missing = f"module {__name__!r} has no attribute {name!r}"
        if name.startswith("npu_moe_distribute_"):
            missing += ": the collective operators are not supported; use qmoe.distributed"
        raise AttributeError(missing)
