"""Which implementation runs the ops on each device."""

import contextlib
import ctypes
import functools
import importlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from qmoe._runtime import devices
from qmoe._runtime.devices import on_gpu
from qmoe.kernels.cpu import _library as library

BACKENDS = (*library.INSTRUCTION_SETS, "torch")

_CPU = torch.device("cpu")
_OLDEST_TRITON = 3, 6

_forced: str | None = None  # by `set_backend`
# By `use_backend`, whose None is a choice too. It is unset outside a block.
_in_block: ContextVar[str | None] = ContextVar("qmoe_backend")


class SlowPathWarning(UserWarning):
    """The compiled kernels are unavailable, so ops run as plain PyTorch."""


def available_backends(device: torch.device | str = _CPU) -> list[str]:
    """The backends that work on this machine for tensors on `device`, fastest first."""
    device = torch.device(device)
    if on_gpu(device):
        return ["torch"] if _why_no_triton(device) else ["triton", "torch"]
    return [*(_instruction_sets() if device.type == "cpu" else ()), "torch"]


def get_backend(device: torch.device | str = _CPU) -> str:
    """What tensors on `device` run on: an instruction set, "triton", or "torch" for PyTorch."""
    device = device if isinstance(device, torch.device) else torch.device(device)
    if on_gpu(device):
        plain = (_in_block.get(_forced) or os.environ.get("QMOE_BACKEND")) == "torch"
        return "torch" if plain else _default_on_gpu(device)
    return (_in_block.get(_forced) or _default()) if device.type == "cpu" else "torch"


def backend_choice() -> object:
    """A value that changes whenever a device's backend does, and is cheaper than `get_backend`."""
    on_cards = torch.cuda.is_initialized() and os.environ.get("QMOE_BACKEND")
    return _in_block.get(_forced), "cpu" in devices.GPU_TYPES, on_cards


def current_library() -> ctypes.CDLL:
    name = _in_block.get(_forced) or _default()
    # Another thread may have forced "torch" since the op chose its kernel.
    return library.load(_instruction_sets()[0] if name == "torch" else name)


def set_backend(name: str | None) -> None:
    """Force the CPU's backend, or "torch" on every device. None goes back to the default.

    It holds for the whole process, but not inside `use_backend` blocks. If it is called in one, it
    holds only for the rest of that block.
    """
    global _forced
    chosen = None if name is None else _usable(name, "backend")
    if _in_block.get("") == "":
        _forced = chosen
    else:
        _in_block.set(chosen)


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Choose a backend, as `set_backend` does, for a ``with`` block in this thread or task only."""
    token = _in_block.set(None if name is None else _usable(name, "backend"))
    try:
        # A GPU's backward pass would run on autograd's own threads, which are outside the block.
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        with contextlib.suppress(ValueError):  # a generator may be closed by another thread
            _in_block.reset(token)


def _usable(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source}: expected one of {', '.join(BACKENDS)}, got {name!r}")
    if name != "torch" and (reason := library.why_unavailable(name)):
        raise RuntimeError(f"{source}: {name} is unavailable because {reason}")
    return name


def _instruction_sets() -> list[str]:
    return [name for name in library.INSTRUCTION_SETS if not library.why_unavailable(name)]


def _why_no_triton(device: torch.device) -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "its kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability)
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"triton did not import ({error}); install qmoe's gpu extra"
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return "its kernels need triton {}.{}, not {}".format(*_OLDEST_TRITON, triton.__version__)
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its driver now
        return f"triton did not start ({error}); it needs a C compiler and Python's headers"
    return None


def _slow_path(where: str, reason: str | None) -> str:
    warnings.warn(
        f"qmoe is on its slow PyTorch path{where} because {reason}. "
        "Set QMOE_BACKEND=torch to silence this.",
        SlowPathWarning,
        stacklevel=1,
    )
    return "torch"


@functools.cache
def _default() -> str:
    if name := os.environ.get("QMOE_BACKEND"):
        return _usable(name, "QMOE_BACKEND")
    usable = _instruction_sets()
    return usable[0] if usable else _slow_path("", library.why_unavailable(library.BASELINE))


@functools.cache
def _default_on_gpu(device: torch.device) -> str:
    return _slow_path(f" on {device}", reason) if (reason := _why_no_triton(device)) else "triton"
