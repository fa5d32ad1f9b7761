"""Converting whole models."""

from qmoe.lora import add_lora, remove_lora
from qmoe.quantization._calibration.data import Calibration
from qmoe.quantization._convert import quantize
from qmoe.quantization._merge.merge import merge_lora
from qmoe.quantization._merge.report import MergeReport
from qmoe.quantization._report import CalibrationReport, QuantizeReport
from qmoe.quantization._size.budget import SizePlan

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.quantization._calibration.data import as_calibration, text_windows, token_windows
from qmoe.quantization._calibration.passes import fit_decoder, fittable
from qmoe.quantization._convert import (
    carry_out,
    carry_out_fit,
    converted,
    quantized_layer,
    swap_modules,
)
from qmoe.quantization._hf_experts import fused_activation, is_hf_experts
from qmoe.quantization._matrices import blank, laid_out, matrices, rounded
from qmoe.quantization._plan import (
    HEAD_WEIGHTS,
    REQUESTED,
    ROUTER,
    Overrides,
    Plan,
    check_roundable,
    convertible,
    make_plan,
    parse_overrides,
    planned_layers,
    reasons_to_leave,
    restricted,
    scheme_of,
)
from qmoe.quantization._size.budget import Choice
from qmoe.quantization._size.sensitivity import measure
from qmoe.quantization._smoothed import mark_smoothing, smoothing_of, stored_smoothing

__all__ = [
    "Calibration",
    "CalibrationReport",
    "MergeReport",
    "QuantizeReport",
    "SizePlan",
    "add_lora",
    "merge_lora",
    "quantize",
    "remove_lora",
]
