"""PyTorch layers for quantized Mixture-of-Experts models."""

from qmoe import cache, distributed, formats, functional, layers, lora, models, npu
from qmoe.cache import CacheFullError, KVCache, PagedKVCache
from qmoe.capture import Captured, CaptureStatus, capture
from qmoe.checkpoint import (
    convert,
    load,
    load_lora,
    load_weights,
    plan_size,
    save,
    save_lora,
    save_weights,
)
from qmoe.evaluation import Evaluation, LayerError, evaluate
from qmoe.formats import Scheme
from qmoe.kernels import (
    SlowPathWarning,
    available_backends,
    get_backend,
    set_backend,
    use_backend,
)
from qmoe.layers import offload_experts
from qmoe.lora import add_lora, remove_lora
from qmoe.models import generate
from qmoe.quantization import (
    Calibration,
    CalibrationReport,
    MergeReport,
    QuantizeReport,
    SizePlan,
    merge_lora,
    quantize,
)

__version__ = "0.1.0"

__all__ = [
    "CacheFullError",
    "Calibration",
    "CalibrationReport",
    "CaptureStatus",
    "Captured",
    "Evaluation",
    "KVCache",
    "LayerError",
    "MergeReport",
    "PagedKVCache",
    "QuantizeReport",
    "Scheme",
    "SizePlan",
    "SlowPathWarning",
    "add_lora",
    "available_backends",
    "cache",
    "capture",
    "convert",
    "distributed",
    "evaluate",
    "formats",
    "functional",
    "generate",
    "get_backend",
    "layers",
    "load",
    "load_lora",
    "load_weights",
    "lora",
    "merge_lora",
    "models",
    "npu",
    "offload_experts",
    "plan_size",
    "quantize",
    "remove_lora",
    "save",
    "save_lora",
    "save_weights",
    "set_backend",
    "use_backend",
]
