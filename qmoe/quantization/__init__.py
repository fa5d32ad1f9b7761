"""Converting whole models."""

from qmoe.quantization._adapt import add_lora, remove_lora
from qmoe.quantization._calibration.data import Calibration
from qmoe.quantization._convert import quantize
from qmoe.quantization._report import CalibrationReport, QuantizeReport

__all__ = [
    "Calibration",
    "CalibrationReport",
    "QuantizeReport",
    "add_lora",
    "quantize",
    "remove_lora",
]
