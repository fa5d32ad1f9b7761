"""Which implementation runs the ops on a CPU."""

import contextlib
import ctypes
import functools
import os
import warnings
from collections.abc import Iterator

from qmoe.kernels.cpu import _library as library

BACKENDS = (*library.INSTRUCTION_SETS, "torch")

_forced: str | None = None


class SlowPathWarning(UserWarning):
    """The compiled kernels are unavailable, so ops run as plain PyTorch."""


def available_backends() -> list[str]:
    """The backends that work on this machine, fastest first."""
    return [name for name in BACKENDS if name == "torch" or not library.why_unavailable(name)]


def get_backend() -> str:
    """The backend that CPU tensors run on: an instruction set, or ``"torch"`` for PyTorch."""
    return _forced or _default()


def current_library() -> ctypes.CDLL:
    name = get_backend()
    # Another thread may have forced "torch" since the op chose its kernel.
    return library.load(available_backends()[0] if name == "torch" else name)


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
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    if name != "torch" and (reason := library.why_unavailable(name)):
        raise RuntimeError(f"{source}: {name} is unavailable because {reason}")
    return name


@functools.cache
def _default() -> str:
    if name := os.environ.get("QMOE_BACKEND"):
        return _usable(name, "QMOE_BACKEND")
    if (fastest := available_backends()[0]) == "torch":
        reason = library.why_unavailable(library.BASELINE)
        warnings.warn(
            f"qmoe is on its slow PyTorch path because {reason}. "
            "Set QMOE_BACKEND=torch to silence this.",
            SlowPathWarning,
            stacklevel=1,
        )
    return fastest
