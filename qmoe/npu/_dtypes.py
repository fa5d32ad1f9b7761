"""The names that torch_npu has for its dtype numbers."""

import torch

from qmoe.functional import ascend_dtypes

DType = torch.dtype | int
dtype_named = ascend_dtypes.dtype_named
_NUMBER = {dtype: number for dtype, (_, number) in ascend_dtypes.NUMBERS.items()}

float32 = _NUMBER[torch.float32]
float16 = _NUMBER[torch.float16]
int8 = _NUMBER[torch.int8]
int32 = _NUMBER[torch.int32]
uint8 = _NUMBER[torch.uint8]
int64 = _NUMBER[torch.int64]
bfloat16 = _NUMBER[torch.bfloat16]
float8_e5m2 = _NUMBER[torch.float8_e5m2]
float8_e4m3fn = _NUMBER[torch.float8_e4m3fn]
# These five name what torch_npu keeps in plain bytes or words.
int4 = _NUMBER[torch.quint4x2]
hifloat8 = ascend_dtypes.HIFLOAT8
float8_e8m0fnu = _NUMBER[torch.float8_e8m0fnu]
float4_e2m1fn_x2 = _NUMBER[torch.float4_e2m1fn_x2]
float4_e1m2fn_x2 = ascend_dtypes.FLOAT4_E1M2
