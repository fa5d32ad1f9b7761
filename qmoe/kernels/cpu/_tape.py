"""Recording kernel calls, to run them again in one call from Python."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor, UntypedStorage

from qmoe.kernels._backend import current_library
from qmoe.kernels.cpu import _library as library

recording: ContextVar[Tape | None] = ContextVar("qmoe_tape", default=None)


@functools.cache
def _address(compiled: ctypes.CDLL, kernel: str) -> int | None:
    return ctypes.cast(getattr(compiled, kernel), ctypes.c_void_p).value


class Tape:
    """Kernel calls on fixed memory, which the tape keeps alive.

    Attributes:
        complete: False once a kernel has read something that was neither given to `record` nor
            written by an earlier kernel. Torch computed it, and a replay would leave it stale.
    """

    def __init__(self, starts: Sequence[int]) -> None:
        self.complete = True
        self._library = current_library()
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
        storages = list(map(Tensor.untyped_storage, tensors))
        self._known.update(map(UntypedStorage.data_ptr, storages))
        self._alive += storages

    def need(self, tensors: Iterable[Tensor]) -> None:
        storages = map(Tensor.untyped_storage, tensors)
        self.complete &= self._known.issuperset(map(UntypedStorage.data_ptr, storages))

    def append(self, kernel: str, arguments: bytes, referenced: object) -> None:
        fixed = array("B", arguments)
        self._alive += (fixed, referenced)
        self._calls += struct.pack("2Q", _address(self._library, kernel), fixed.buffer_info()[0])

    def share_starts(self, starts: array[int]) -> array[int]:
        """The one array of positions that all attention calls read, and `play` rewrites."""
        self.complete &= starts == self._starts
        return self._starts if self.complete else starts

    def play(self, starts: Sequence[int]) -> None:
        memoryview(self._starts)[:] = array("q", starts)  # a view cannot move or resize it
        calls = struct.pack("q", len(self._calls) // 16) + self._calls
        library.run(self._library, "qmoe_replay", calls)
