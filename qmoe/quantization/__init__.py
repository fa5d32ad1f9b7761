"""Converting whole models."""

from qmoe.quantization._adapt import add_lora, remove_lora
from qmoe.quantization._convert import quantize
from qmoe.quantization._report import QuantizeReport

__all__ = ["QuantizeReport", "add_lora", "quantize", "remove_lora"]
