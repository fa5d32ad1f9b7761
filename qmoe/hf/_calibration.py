"""Calibrating a transformers model that has just been loaded."""

from typing import Any

from qmoe._runtime.aliases import Progress
from qmoe.quantization import Calibration, Plan, QuantizeReport, quantize


def calibrated(
    model: Any, plan: Plan, options: Calibration, progress: Progress | None
) -> QuantizeReport:
    """Carry out `plan`, with the rounding fitted to the data."""
    return quantize(model, None, overrides=plan.schemes, calibration=options, progress=progress)
