"""PyTorch layers for quantized Mixture-of-Experts models."""

from qmoe import formats, functional, layers, models
from qmoe.checkpoint import load, load_weights, save, save_weights
from qmoe.formats import Scheme
from qmoe.kernels import (
    SlowPathWarning,
    available_backends,
    get_backend,
    set_backend,
    use_backend,
)
from qmoe.layers import KVCache
from qmoe.models import generate
from qmoe.quantization import QuantizeReport, quantize

__version__ = "0.1.0"

__all__ = [
    "KVCache",
    "QuantizeReport",
    "Scheme",
    "SlowPathWarning",
    "available_backends",
    "formats",
    "functional",
    "generate",
    "get_backend",
    "layers",
    "load",
    "load_weights",
    "models",
    "quantize",
    "save",
    "save_weights",
    "set_backend",
    "use_backend",
]
