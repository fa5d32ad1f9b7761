"""Quantizing whole models."""

from qmoe.quantization._convert import quantize
from qmoe.quantization._report import QuantizeReport

__all__ = ["QuantizeReport", "quantize"]
