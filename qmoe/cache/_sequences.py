"""The record of a cache's sequences: which rows a call holds, and how long each is.

The host keeps the record, and sends the kernels what they need of it. The exception is code that
runs again without Python: a user's CUDA graph, or a compiled model on a paged cache. For it each
layer has a counter on the device, from which the host then catches up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from qmoe._runtime.devices import capturing, index_tensor, on_gpu
from qmoe._runtime.memory import allocate, outside_inference_mode
from qmoe._runtime.transfers import host_view, staged, upload
from qmoe.cache._arena import Arena


@dataclass(eq=False)
class Count:
    """How many tokens of each sequence one layer has seen.

    Attributes:
        lengths: empty until the layer is used. The list is replaced and never changed, so layers
            that are in step share one, and a checkpoint need not copy it.
        counter: the same on the device, for a GPU or a paged cache.
    """

    lengths: list[int] = field(default_factory=list)
    counter: Tensor | None = None


class Places(NamedTuple):
    """Where a call's tokens go: its rows, their lengths so far, and the largest of those."""

    rows: list[int]
    starts: list[int]
    longest: int


@dataclass(eq=False)
class Checkpoint:
    """What an open `atomic` block needs to undo itself.

    Attributes:
        saved: by store and row, what the block has overwritten.
        cuts: by row, the least length that the block has truncated to.
    """

    size: int | None
    lengths: dict[Count, list[int]]
    saved: dict[object, dict[int, Any]] = field(default_factory=dict)
    cuts: dict[int, int] = field(default_factory=dict)

    def length(self, count: Count, row: int) -> int:
        """What a row would go back to."""
        length = lengths[row] if (lengths := self.lengths.get(count)) else 0
        return min(length, self.cuts.get(row, length))


def check_not_capturing() -> None:
    """For allocating: a graph would make the cache anew at every replay."""
    if capturing():
        raise RuntimeError(
            "cache: cannot be made or grow inside a CUDA graph; run a step before capturing, and "
            "give a KVCache the capacity it will need"
        )


class Sequences:
    """What the layers of one cache have in common.

    Attributes:
        rows: the sequences that a call holds, which are all unless some are `selected`.
        padding: in a padded call, how many tokens of each row are real.
        behind: code on the device advances the counters, so the host's lengths may be stale.
        captured: that code is a CUDA graph, so no tensor of the cache may be replaced.
        bound: replays that point into the cache's tensors, by their recording.
        settled: none of those tensors has been replaced since the pool's `layout` was made.
        arena: where the tensors come from, if they are to serve a later cache too.
        ahead: stands for a step that has run but is not counted, until anything else touches
            the cache.
        sent: by name, the values that a tensor on the device holds, if they are known, and it.
        tracing: a step is being recorded. `host_use` then says what a replay would miss.
    """

    def __init__(self, size: int | None, paged: bool) -> None:
        self.paged = paged
        self.selected = self.behind = self.captured = self.tracing = self.settled = False
        self.padding: list[int] | None = None
        self.host_use: str | None = None
        self.checkpoints: list[Checkpoint] = []
        self.bound: WeakKeyDictionary[Any, Any] | None = None
        self.arena: Arena | None = None
        self.ahead: object = None
        self.sent: dict[str, tuple[list[int] | None, Tensor]] = {}
        self._buffers: dict[tuple[str, int, torch.device], Tensor] = {}
        # The layers of a step ask the same of the same lists, so the last answers are kept.
        self._places: tuple[object, Places] = None, Places([], [], 0)
        self._advanced: tuple[object, object, object, list[int]] = None, None, None, []
        self.resize(size)

    def __getstate__(self) -> dict[str, Any]:
        passing = dict.fromkeys(["bound", "arena", "ahead"])
        return (
            vars(self) | passing | {"checkpoints": [], "sent": {}, "_buffers": {}, "settled": False}
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update(self.__getstate__())  # an earlier release's pickle lacks some of these

    def resize(self, size: int | None) -> None:
        self.size = size
        if not self.selected:
            self.rows = list(range(size or 0))

    def note(self, host_use: str) -> None:
        if not is_compiling() and self.tracing:
            self.host_use = self.host_use or host_use

    def moved(self) -> None:
        """One of the cache's tensors has been replaced by another."""
        self.bound = self.ahead = None
        self.settled = False
        self.note("it changes the cache's form")

    def allocate(
        self,
        purpose: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        *,
        huge_pages: bool = False,
    ) -> Tensor:
        """An empty tensor that steps will read or write in place."""
        with outside_inference_mode():
            if is_compiling() or self.arena is None or self.arena.device != device:
                return allocate(shape, dtype, device, huge_pages=huge_pages)
            return self.arena.take(purpose, shape, dtype)

    def on_host(self) -> bool:
        """Whether the code that runs now will have Python run again for its next step."""
        return not self.paged if is_compiling() else not capturing()

    def admit(self, count: Count, batch: int, device: torch.device) -> None:
        """Take note that `batch` sequences have arrived at a layer."""
        if batch != len(self.rows):
            raise ValueError(f"cache: expected a batch of {len(self.rows)} sequences, got {batch}")
        if self.ahead is not None:
            self.ahead = None
        if not count.lengths:
            check_not_capturing()
            count.lengths = [0] * (self.size or 0)
        if count.counter is None and (self.paged or on_gpu(device)):
            check_not_capturing()
            with outside_inference_mode():
                count.counter = (index_tensor if is_compiling() else upload)(count.lengths, device)
        if not self.on_host():
            self.behind = True
        if capturing():
            self.captured = True

    def lengths(self, count: Count) -> list[int]:
        """A layer's lengths, for all rows."""
        if self.behind and count.counter is not None and self.on_host() and not is_compiling():
            count.lengths = count.counter.tolist()
        return count.lengths

    def places(self, count: Count) -> Places:
        lengths, rows = self.lengths(count), self.rows
        if not is_compiling() and self._places[0] is lengths and self._places[1].rows is rows:
            return self._places[1]
        starts = [lengths[row] for row in rows]
        places = Places(rows, starts, max([0, *starts]))
        if not is_compiling():
            self._places = lengths, places
        return places

    def index(self, device: torch.device) -> Tensor:
        """The rows, ``[B]``."""
        return self.send("rows", self.rows, device)

    def starts(self, count: Count, device: torch.device) -> Tensor:
        """Their lengths so far, ``[B]``."""
        if count.counter is not None and (is_compiling() or capturing()):
            return count.counter[self.index(device)]
        return self.send("starts", self.places(count).starts, device)

    def send(self, name: str, values: list[int], device: torch.device) -> Tensor:
        """`values` on the device, in memory that stays in place from step to step."""
        if is_compiling():
            return torch.tensor(values, dtype=torch.int64, device=device)
        if capturing():  # a graph needs a copy that later calls will not overwrite
            return index_tensor(values, device)
        known, tensor = self.sent.get(name, (None, None))
        if tensor is None or tensor.device != device or tensor.shape[0] != len(values):
            # Each batch size keeps its own, so a call of another size costs no replay its binding.
            if (key := (name, len(values), device)) not in self._buffers:
                self._buffers[key] = self.allocate(name, [len(values)], torch.int64, device)
            known, tensor = None, self._buffers[key]
            self.note("it changes the cache's form")
        elif known is values:
            return tensor
        if known != values:
            self.note("its layers are not all at the same position")
            self.sent[name] = None, tensor  # in case of an interrupt
            tensor.copy_(staged(values, device), non_blocking=on_gpu(device))
        self.sent[name] = values, tensor
        return tensor

    def advance(self, count: Count, added: int | list[int] | Tensor) -> None:
        """Count new tokens: one number, or one for each row. Only a device takes a tensor."""
        counter, on_device = count.counter, is_compiling() or capturing()
        if counter is not None and on_device:
            index = self.index(counter.device)
            if isinstance(added, int):
                counter.index_add_(0, index, torch.full_like(index, added))
            else:
                each = added if isinstance(added, Tensor) else index_tensor(added, counter.device)
                counter.index_add_(0, index, each.long())
        if self.on_host():
            assert not isinstance(added, Tensor)
            count.lengths = self.added(self.lengths(count), added)
            if not on_device and not self.tracing:
                self.update_counters([count])

    def added(self, lengths: list[int], added: int | list[int]) -> list[int]:
        """`lengths` once the call's rows have got these tokens."""
        rows = self.rows
        if not is_compiling():
            before, of_rows, amount, after = self._advanced
            if of_rows is rows and amount == added and (before is lengths or before == lengths):
                return after
        each = [added] * len(rows) if isinstance(added, int) else added
        by_row = {row: each[i] for i, row in enumerate(rows)}
        # Built anew, since torch 2.11 cannot assign a symbolic int to an item of a list.
        after = [length + by_row.get(row, 0) for row, length in enumerate(lengths)]
        if not is_compiling():
            self._advanced = lengths, rows, added, after
        return after

    def update_counters(self, counts: list[Count]) -> None:
        """Tell the device of these layers' lengths, which are equal."""
        self.ahead = None
        if counters := [count.counter for count in counts if count.counter is not None]:
            source = self.send("lengths", counts[0].lengths, counters[0].device)
            with torch.inference_mode():  # which may write to tensors made in either mode
                torch._foreach_copy_(counters, [source] * len(counters))

    def count_one(self, counts: list[Count]) -> None:
        """`update_counters` after a step of one token, whose `starts` have been sent.

        It also readies the next step's `starts`. If the step held all rows, a GPU counts by itself
        in one kernel, and nothing is sent.
        """
        known, starts = self.sent["starts"]
        gpu = on_gpu(starts.device)
        if known is None or (gpu and len(self.rows) != self.size):
            return self.update_counters(counts)
        later = [start + 1 for start in known]
        self.ahead, self.sent["starts"] = None, (None, starts)
        if gpu:
            counters = [count.counter for count in counts if count.counter is not None]
            with torch.inference_mode():
                torch._foreach_add_([starts, *counters], 1)
        else:
            host_view(starts)[:] = later
            self.update_counters(counts)
        self.sent["starts"] = later, starts
