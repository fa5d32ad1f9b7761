"""What every cache has: a batch of sequences, of which some may be selected."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check_dtype, check_positive
from qmoe._runtime.devices import capturing, index_tensor, on_gpu
from qmoe._runtime.memory import outside_inference_mode


@dataclass
class Batch:
    """What the layers of one cache have in common.

    Attributes:
        recording: the decoder is capturing a step, and will tell the cache of each replay.
        captured: a user's CUDA graph holds the cache, and advances it behind the host's back.
    """

    size: int | None
    dtype: torch.dtype | None
    selected: list[int] | None = None
    allocations: int = 0
    capacity: int = 0
    recording: bool = False
    captured: bool = False
    _index: tuple[list[int], Tensor] | None = None

    @property
    def rows(self) -> list[int]:
        return list(range(self.size or 0)) if self.selected is None else self.selected

    def admit(self, count: int) -> list[int]:
        """The rows of the `count` sequences that have arrived at a layer."""
        if self.size is None:
            self.size = count
        if count != len(rows := self.rows):
            raise ValueError(f"cache: expected a batch of {len(rows)} sequences, got {count}")
        if capturing() and not self.recording:
            self.captured = True
        return rows

    def index(self, device: torch.device) -> Tensor:
        """`rows` as a tensor, which a GPU is sent once for all layers and steps."""
        rows = self.rows
        if torch.compiler.is_compiling() or not on_gpu(device):
            return torch.tensor(rows, dtype=torch.int64, device=device)
        if capturing() and not self.recording:  # the graph may outlive the one that is kept here
            return index_tensor(rows, device)
        if self._index is None or (self._index[0], self._index[1].device) != (rows, device):
            with outside_inference_mode():
                self._index = rows, index_tensor(rows, device)
        return self._index[1]


def check_not_capturing() -> None:
    """For allocating: a graph would make the cache anew at every replay."""
    if capturing():
        raise RuntimeError(
            "cache: cannot be made or grow inside a CUDA graph; run a step before capturing, and "
            "give a KVCache the capacity it will need"
        )


class Cache(ABC):
    def __init__(self, batch_size: int | None, dtype: torch.dtype | None) -> None:
        if batch_size is not None:
            check_positive(batch_size=batch_size)
        if dtype is not None:
            check_dtype("dtype", dtype, FLOATS)
        self._batch = Batch(batch_size, dtype)

    __iter__ = None  # or Python would iterate by __getitem__, which never runs out

    @property
    @abstractmethod
    def lengths(self) -> list[int]:
        """How many tokens each (selected) sequence has, which is the position of its next one."""

    @abstractmethod
    def _cut(self, rows: list[int], limits: list[int]) -> None: ...

    def truncate(self, length: int | Sequence[int]) -> None:
        """Forget all but the first `length` tokens: one number, or one per (selected) sequence."""
        rows = self._batch.rows
        limits = [length] * len(rows) if isinstance(length, int) else list(length)
        if len(limits) != len(rows) or any(limit < 0 for limit in limits):
            raise ValueError(f"length: expected 1 or {len(rows)} non-negative ints, got {length}")
        self._cut(rows, limits)

    @contextlib.contextmanager
    def select(self, rows: Sequence[int]) -> Iterator[None]:
        """Within the block, a batch holds these sequences only. So none ever needs padding."""
        batch, rows = self._batch, list(rows)
        if len(set(rows)) != len(rows) or not all(0 <= row < (batch.size or 0) for row in rows):
            raise ValueError(
                f"rows: expected different ones below batch_size = {batch.size}, got {rows}"
            )
        before, batch.selected = batch.selected, rows
        try:
            yield
        finally:
            batch.selected = before

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """If the block fails or is interrupted, forget what it added, so no layer is left ahead."""
        if capturing():  # nothing runs yet, and the lengths may be out of reach
            yield
            return
        before = self.lengths
        try:
            yield
        except BaseException:
            self.truncate(before or 0)
            raise
