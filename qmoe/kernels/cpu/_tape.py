"""Recording kernel calls, to run them again in one call from Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from array import array
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from qmoe.kernels._backend import current_library
from qmoe.kernels.cpu import _library as library

recording: ContextVar[Tape | None] = ContextVar("qmoe_tape", default=None)


@functools.cache
def _address(compiled: ctypes.CDLL, kernel: str) -> int | None:
    return ctypes.cast(getattr(compiled, kernel), ctypes.c_void_p).value


class Tape:
    """Kernel calls on fixed memory.

    Attributes:
        tensors: all that the calls point to. The tape is good while their memory stays in place.
        kernels: the name of each call.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.kernels: list[str] = []
        self._library = current_library()
        self._arguments: list[array[int]] = []
        self._calls = bytearray()  # the structs Call of api.h

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Within the block, this thread's kernel calls go on the tape and are not run."""
        token = recording.set(self)
        try:
            yield
        finally:
            recording.reset(token)

    def append(self, kernel: str, arguments: bytes, tensors: Iterable[Tensor]) -> None:
        self.tensors += tensors
        self.kernels.append(kernel)
        self._arguments.append(fixed := array("B", arguments))
        self._calls += struct.pack("2Q", _address(self._library, kernel), fixed.buffer_info()[0])

    def extend(self, other: Tape) -> None:
        self.tensors += other.tensors
        self.kernels += other.kernels
        self._arguments += other._arguments
        self._calls += other._calls

    def play(self) -> None:
        library.run(self._library, "qmoe_replay", self._packed())

    def trace(self, threads: int, room: int = 1 << 14) -> Tensor:
        """Play it on one thread, with its loops cut into the tasks that `threads` would get.

        Returns:
            A row for each task and each serial stretch, at most `room`: the index of its call,
            which of that call's loops it is in (from 1 on, or 0 for none), and its nanoseconds.
        """
        spans, calls = torch.full((room, 3), -1, device="cpu"), array("B", self._packed())
        fields = spans.data_ptr(), 0, room, threads, calls.buffer_info()[0]
        library.run(self._library, "qmoe_trace", struct.pack("5q", *fields))
        return spans[spans[:, 0] >= 0]

    def _packed(self) -> bytes:
        return struct.pack("q", len(self._arguments)) + self._calls
