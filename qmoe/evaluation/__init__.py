"""Measuring what quantization cost a model."""

from qmoe.evaluation._evaluate import evaluate
from qmoe.evaluation._results import Evaluation, LayerError

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.evaluation._evaluate import check_options, open_text
from qmoe.evaluation._plot import new_figure

__all__ = ["Evaluation", "LayerError", "evaluate"]
