"""Measuring what quantization cost a model."""

from qmoe.evaluation._evaluate import evaluate
from qmoe.evaluation._results import Evaluation, LayerError

__all__ = ["Evaluation", "LayerError", "evaluate"]
