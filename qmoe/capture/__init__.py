"""Recording a model's one-token step, and replaying it without Python."""

from qmoe.capture._module import Captured, capture
from qmoe.capture._replayer import CaptureStatus

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.capture._replayer import Replayer

__all__ = ["CaptureStatus", "Captured", "capture"]
