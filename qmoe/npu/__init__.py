"""Ascend's operators under their own names and conventions, as adapters over `qmoe.functional`.

Weights are ``[K, N]`` here, and a group list holds ends unless its function says counts.
"""

from qmoe.functional import HIFLOAT8 as hifloat8
from qmoe.layers import LinearWeightQuant
from qmoe.npu._attention import npu_quant_lightning_indexer, npu_sparse_flash_attention
from qmoe.npu._packing import npu_convert_weight_to_int4pack, npu_trans_quant_param
from qmoe.npu._quant_matmul import (
    npu_quant_gmm,
    npu_quant_gmm_v2,
    npu_weight_quant_batchmatmul,
    npu_weight_quant_gmm,
    npu_weight_quant_gmm_v2,
)
from qmoe.npu._quantize import npu_dequant_swiglu_quant, npu_dynamic_quant, npu_swiglu_quant
from qmoe.npu._training import (
    npu_gmm,
    npu_gmm_v2,
    npu_grouped_matmul_add,
    npu_grouped_matmul_add_,
    npu_groupmatmul_add_fp32,
)

__all__ = [
    "LinearWeightQuant",
    "hifloat8",
    "npu_convert_weight_to_int4pack",
    "npu_dequant_swiglu_quant",
    "npu_dynamic_quant",
    "npu_gmm",
    "npu_gmm_v2",
    "npu_grouped_matmul_add",
    "npu_grouped_matmul_add_",
    "npu_groupmatmul_add_fp32",
    "npu_quant_gmm",
    "npu_quant_gmm_v2",
    "npu_quant_lightning_indexer",
    "npu_sparse_flash_attention",
    "npu_swiglu_quant",
    "npu_trans_quant_param",
    "npu_weight_quant_batchmatmul",
    "npu_weight_quant_gmm",
    "npu_weight_quant_gmm_v2",
]
