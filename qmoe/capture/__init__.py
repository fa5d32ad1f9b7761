"""Recording a model's one-token step, and replaying it without Python."""

from qmoe.capture._module import Captured, capture
from qmoe.capture._replayer import CaptureStatus

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.capture._arguments import call_form
from qmoe.capture._reach import CONSTANTS, is_ours
from qmoe.capture._replayer import Replayer
from qmoe.capture._trace import called_again

__all__ = ["CaptureStatus", "Captured", "capture"]
