"""Compiled kernels and the choice between them. Reach them through `qmoe.functional`."""

from qmoe.kernels._backend import (
    SlowPathWarning,
    available_backends,
    get_backend,
    set_backend,
    use_backend,
)

__all__ = ["SlowPathWarning", "available_backends", "get_backend", "set_backend", "use_backend"]
