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
    FlatMap,
    FlatWeight,
    SequenceLayout,
    sums_exactly,
)
from qmoe.kernels._backend import BACKENDS
from qmoe.kernels.cpu._library import BadValueError
from qmoe.kernels.cpu._tape import Tape

__all__ = ["SlowPathWarning", "available_backends", "get_backend", "set_backend", "use_backend"]
