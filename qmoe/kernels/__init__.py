"""Compiled kernels and the choice between them. Reach them through `qmoe.functional`."""

from qmoe.kernels._backend import (
    SlowPathWarning,
    available_backends,
    get_backend,
    set_backend,
    use_backend,
)

# isort: split
# For qmoe's other packages. Only `__all__` is public.
from qmoe.kernels import _ops as ops
from qmoe.kernels._arguments import (
    ACTIVATIONS,
    AttentionForm,
    InputMap,
    SequenceLayout,
    input_map_of,
    sums_exactly,
)
from qmoe.kernels._backend import BACKENDS, backend_choice
from qmoe.kernels.cpu._library import BadValueError
from qmoe.kernels.cpu._prepared import CallObserver, PreparedCall, constant
from qmoe.kernels.cpu._tape import Tape, recording

__all__ = ["SlowPathWarning", "available_backends", "get_backend", "set_backend", "use_backend"]
