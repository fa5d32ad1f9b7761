"""Recording kernel calls, to run them again in one call from Python."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor

from qmoe.kernels.cpu import _library as library

recording: ContextVar[Tape | None] = ContextVar("qmoe_tape", default=None)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Tape:
    """Kernel calls on fixed memory, which the tape keeps alive.

    Attributes:
        complete: False once a kernel has read something that was neither given to `record` nor
            written by an earlier kernel. Torch computed it, and a replay would leave it stale.
    """

    def __init__(self, starts: Sequence[int]) -> None:
        self.complete = True
        self._starts = array("q", starts)
        self._known: set[int] = set()
        self._alive: list[object] = []
        self._calls = bytearray()  # the structs Call of api.h

    @contextlib.contextmanager
    def record(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        self.give(inputs)
        token = recording.set(self)
        try:
            yield
        finally:
            recording.reset(token)

    def give(self, tensors: Iterable[Tensor]) -> None:
        """Declare tensors to be up to date whenever the tape runs."""
        for tensor in tensors:
            self._known.add(_storage(tensor))
            self._alive.append(tensor.untyped_storage())

    def need(self, tensors: Iterable[Tensor]) -> None:
        self.complete &= self._known.issuperset(map(_storage, tensors))

    def append(self, kernel: str, arguments: bytes, referenced: object) -> None:
        self._alive += (arguments, referenced)
        pointers = getattr(library.load(), kernel), ctypes.c_char_p(arguments)
        self._calls += struct.pack("2Q", *(ctypes.cast(p, ctypes.c_void_p).value for p in pointers))

    def share_starts(self, starts: array[int]) -> array[int]:
        """The one array of positions that all attention calls read, and `play` rewrites."""
        self.complete &= starts == self._starts
        return self._starts if self.complete else starts

    def play(self, starts: Sequence[int]) -> None:
        memoryview(self._starts)[:] = array("q", starts)  # a view cannot move or resize it
        library.run("qmoe_replay", struct.pack("q", len(self._calls) // 16) + self._calls)
