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
    L2_EPS,
    MOST_GROUPED_ROWS,
    MOST_ROWS,
    MX_ROUNDINGS,
    SCORINGS,
    SPAN,
    AttentionForm,
    InputMap,
    ScanInputs,
    SequenceLayout,
    StateSlots,
    constant,
    general_only,
    input_map_of,
    sorts_picks,
    sums_exactly,
)
from qmoe.kernels._backend import BACKENDS, backend_choice
from qmoe.kernels._deferred import GpuTape
from qmoe.kernels._faults import GUARDED_TYPES, warn_of_faults
from qmoe.kernels._launches import LaunchObserver, MisalignedError, PreparedLaunches
from qmoe.kernels.cpu._fingerprint import Fingerprint
from qmoe.kernels.cpu._library import BadValueError
from qmoe.kernels.cpu._prepared import CallObserver, PreparedCall
from qmoe.kernels.cpu._tape import Tape, recording

__all__ = ["SlowPathWarning", "available_backends", "get_backend", "set_backend", "use_backend"]
