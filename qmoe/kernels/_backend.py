"""Which implementation runs the ops on a CPU."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

from qmoe.kernels.cpu import _library as library

_forced: str | None = None


class SlowPathWarning(UserWarning):
    """The compiled kernels are unavailable, so ops run as plain PyTorch."""


def available_backends() -> list[str]:
    """The backends that work on this machine, fastest first."""
    return ["torch"] if library.why_unavailable() else ["avx2", "torch"]


def get_backend() -> str:
    """The backend that CPU tensors run on: ``"avx2"``, or ``"torch"`` for plain PyTorch."""
    return _forced or _default()


def set_backend(name: str | None) -> None:
    """Force a backend for the whole process; None goes back to the default."""
    global _forced
    _forced = None if name is None else _usable(name, "backend")


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """`set_backend` for the length of a ``with`` block."""
    before = _forced
    set_backend(name)
    try:
        yield
    finally:
        set_backend(before)


def _usable(name: str, source: str) -> str:
    if name not in ("avx2", "torch"):
        raise ValueError(f"{source}: expected 'avx2' or 'torch', got {name!r}")
    if name not in available_backends():
        raise RuntimeError(f"{source}: {name} is unavailable because {library.why_unavailable()}")
    return name


@functools.cache
def _default() -> str:
    if name := os.environ.get("QMOE_BACKEND"):
        return _usable(name, "QMOE_BACKEND")
    if reason := library.why_unavailable():
        warnings.warn(
            f"qmoe is on its slow PyTorch path because {reason}. "
            "Set QMOE_BACKEND=torch to silence this.",
            SlowPathWarning,
            stacklevel=1,
        )
    return available_backends()[0]
