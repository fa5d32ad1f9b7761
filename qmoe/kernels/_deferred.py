"""Noting a GPU's kernel calls instead of making them, so that neighbours can share a launch."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

deferring: ContextVar[GpuTape | None] = ContextVar("qmoe_gpu_tape", default=None)


class KernelCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    options: dict[str, Any]


class GpuTape:
    """Kernel calls on fixed memory. Playing it writes all that the calls would have written."""

    def __init__(self) -> None:
        self.calls: list[KernelCall] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Within the block, this thread's kernel calls go on the tape and are not run."""
        token = deferring.set(self)
        try:
            yield
        finally:
            deferring.reset(token)

    def extend(self, other: GpuTape) -> None:
        self.calls += other.calls

    def play(self) -> None:
        importlib.import_module("qmoe.kernels.triton._fusion").run_fused(self.calls)
