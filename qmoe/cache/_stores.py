"""Where a layer keeps something for each token: in a row per sequence, a ring, or shared blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.cache._blocks import Blocks
from qmoe.cache._sequences import Checkpoint, Count, Sequences, check_not_capturing
from qmoe.functional import CacheFullError

_GRANULE = 256  # tokens; a row's capacity is a multiple of this
_OVERSIZED = 4  # a ring shrinks if one very long call has left it this many times too large

Added = int | list[int] | Tensor


class Form(NamedTuple):
    """What a layer keeps of a token.

    Attributes:
        kind: "rotary" tensors are ``[blocks, heads, tokens, D]``, as that kernel reads them.
            Those of "latent" attention and of "append" are ``[blocks, tokens, ...]``.
        shapes, dtypes: of one token, in each tensor.
    """

    kind: str
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    device: torch.device


class Store(ABC):
    """A layer's tensors of tokens.

    Attributes:
        size: tokens in one block.
        window: None, unless it is a ring that keeps only about so many tokens of a sequence.
    """

    window: int | None = None

    def __init__(self, form: Form, sequences: Sequences, count: Count) -> None:
        self.form, self._sequences, self._count = form, sequences, count
        self.tensors: list[Tensor] = []
        self.size = 0

    def _allocate(self, blocks: int, size: int) -> list[Tensor]:
        check_not_capturing()
        kind, shapes, dtypes, device = self.form
        sizes = [(s[0], size, *s[1:]) if kind == "rotary" else (size, *s) for s in shapes]
        self._sequences.moved()
        return [
            self._sequences.allocate("tokens", (blocks, *one), dtype, device)
            for one, dtype in zip(sizes, dtypes, strict=True)
        ]

    def _by_token(self, tensors: list[Tensor]) -> list[Tensor]:
        """Views ``[blocks, tokens, ...]``."""
        return [t.transpose(1, 2) for t in tensors] if self.form.kind == "rotary" else tensors

    @property
    def width(self) -> int:
        """Columns in the table that `reserve` last returned."""
        return 1

    @abstractmethod
    def has_room(self) -> bool:
        """Whether one more token of each row would need no `make_room`, and displace nothing."""

    @abstractmethod
    def make_room(self, added: Added, length: int) -> None:
        """For a call of `length` tokens, of which `added` are to be written."""

    @abstractmethod
    def reserve(self, added: Added, length: int) -> Tensor:
        """`make_room`, and return the blocks of the call's rows, ``[B, n]``."""

    @abstractmethod
    def dump(self) -> dict[str, Any]:
        """Copies of the tokens that it holds."""

    @abstractmethod
    def load(self, dumped: dict[str, Any], sources: Sequence[int], blocks: Tensor | None) -> None:
        """Fill a new store. Row `i` gets what row ``sources[i]`` had, which lay in `blocks`."""

    def why_no_cut(self, row: int, length: int) -> str | None:
        """Why it could not go on from a sequence's first `length` tokens, if so."""
        return None

    def cut(self, row: int, length: int) -> None:  # noqa: B027
        pass

    def restore(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        pass


class PagedStore(Store):
    """Blocks from the cache's pool."""

    def __init__(self, form: Form, sequences: Sequences, count: Count, blocks: Blocks) -> None:
        super().__init__(form, sequences, count)
        self._blocks, self.size = blocks, blocks.size
        self.tensors = self._allocate(blocks.count, blocks.size)

    @property
    def width(self) -> int:
        return 0 if self._blocks.selection is None else self._blocks.selection.shape[1]

    def has_room(self) -> bool:
        return all(start % self.size for start in self._sequences.places(self._count).starts)

    def make_room(self, added: Added, length: int) -> None:
        self.reserve(added, length)

    def reserve(self, added: Added, length: int) -> Tensor:
        return self._blocks.reserve(self._count, added, length, self.form.device)

    def dump(self) -> dict[str, Any]:
        used = self._blocks.in_use().to(self.form.device)
        return {"tokens": [tensor[used] for tensor in self._by_token(self.tensors)]}

    def load(self, dumped: dict[str, Any], sources: Sequence[int], blocks: Tensor | None) -> None:
        if blocks is not None:
            for tensor, tokens in zip(self._by_token(self.tensors), dumped["tokens"], strict=True):
                tensor[: len(blocks)] = tokens[blocks]


class DenseStore(Store):
    """One block for each sequence, which grows. Position `p` is at ``p % size``."""

    def __init__(self, form: Form, sequences: Sequences, count: Count, capacity: int) -> None:
        super().__init__(form, sequences, count)
        self._capacity = capacity

    def has_room(self) -> bool:
        return self._sequences.places(self._count).longest < self.size

    def make_room(self, added: Added, length: int) -> None:
        places = self._sequences.places(self._count)
        if isinstance(added, list):
            needed = max([0, *map(sum, zip(places.starts, added, strict=True))])
        else:
            needed = places.longest + length
        if needed > self.size or not self.tensors:
            self._resize(self._grown(needed), needed)

    def reserve(self, added: Added, length: int) -> Tensor:
        self.make_room(added, length)
        return self._sequences.index(self.form.device).unsqueeze(1)

    def _grown(self, needed: int) -> int:
        """Growing by half keeps the copying linear, and untouched pages cost no memory."""
        wanted = self._capacity - 1 if needed <= self._capacity else needed * 3 // 2
        return (max(wanted, 0) // _GRANULE + 1) * _GRANULE

    def _resize(self, size: int, needed: int) -> None:
        check_not_capturing()
        if self.tensors and self._sequences.captured:
            raise CacheFullError(
                f"cache: has room for {self.size} tokens, not {needed}, and cannot grow once a "
                "CUDA graph has captured it; give it a capacity"
            )
        lengths, new = self._count.lengths, self._allocate(len(self._count.lengths), size)
        for row, length in enumerate(lengths if self.tensors else ()):
            first = self._first(row, length)
            self._write(new, size, row, first, self._read(row, first, length))
        self.tensors, self.size = new, size

    def _first(self, row: int, length: int) -> int:
        """The first position of a row that it still has."""
        return 0

    def _read(self, row: int, first: int, end: int) -> list[Tensor]:
        return [t[row, first:end] for t in self._by_token(self.tensors)]

    def _write(
        self, tensors: list[Tensor], size: int, row: int, first: int, tokens: Sequence[Tensor]
    ) -> None:
        for tensor, values in zip(self._by_token(tensors), tokens, strict=True):
            tensor[row, first : first + values.shape[0]] = values

    def dump(self) -> dict[str, Any]:
        lengths = self._count.lengths
        firsts = [self._first(row, length) for row, length in enumerate(lengths)]
        rows = [self._read(row, firsts[row], length) for row, length in enumerate(lengths)]
        tokens = [torch.cat(parts) for parts in zip(*rows, strict=True)]
        return {"tokens": tokens, "held": [len(parts[0]) for parts in rows]}

    def load(self, dumped: dict[str, Any], sources: Sequence[int], blocks: Tensor | None) -> None:
        held = dumped["held"]
        self.size = self._grown(max(held, default=0))
        self.tensors = self._allocate(len(sources), self.size)
        rows = list(zip(*(tokens.split(held) for tokens in dumped["tokens"]), strict=True))
        for row, source in enumerate(sources):
            first = self._count.lengths[row] - held[source]
            self._write(self.tensors, self.size, row, first, rows[source])


class RingStore(DenseStore):
    """For a sliding window: new tokens overwrite those that have left it."""

    window: int

    def __init__(
        self, form: Form, sequences: Sequences, count: Count, capacity: int, window: int
    ) -> None:
        super().__init__(form, sequences, count, capacity)
        self.window = window
        self._oldest: dict[int, int] = {}

    def _enough(self, length: int) -> int:
        return ceil_div(self.window - 1 + max(length, 1), _GRANULE) * _GRANULE

    def has_room(self) -> bool:
        return super().has_room() and self.size <= _OVERSIZED * self._enough(1)

    def make_room(self, added: Added, length: int) -> None:
        sequences, enough = self._sequences, self._enough(length)
        if sequences.paged and not sequences.on_host():
            if enough > self.size:
                raise CacheFullError(
                    f"cache: a rolling layer has no room for {length} tokens at once, and cannot "
                    "grow in a compiled model or a CUDA graph"
                )
            return
        places = sequences.places(self._count)
        needed = min(places.longest, self.window - 1) + length
        if needed > self.size or not self.tensors:
            self._resize(self._grown(needed), needed)
        elif self.size > _OVERSIZED * enough and not sequences.captured:
            for row, end in enumerate(self._count.lengths):
                self._forget_before(row, end - enough)
            self._resize(enough, needed)
        if sequences.on_host() and places.longest + length > self.size:
            for row, start in zip(places.rows, places.starts, strict=True):
                self._forget_before(row, start + length - self.size)

    def _forget_before(self, row: int, position: int) -> None:
        """Older tokens are about to go. An open `atomic` block may need them back."""
        for checkpoint in self._sequences.checkpoints:
            end = checkpoint.length(self._count, row)
            first = max(end - self.window + 1, 0)
            if first < min(position, end) and row not in checkpoint.saved.setdefault(self, {}):
                checkpoint.saved[self][row] = first, self._read(row, first, end)
        self._oldest[row] = max(self._oldest.get(row, 0), position)

    def _first(self, row: int, length: int) -> int:
        return min(max(self._oldest.get(row, 0), length - self.size), length)

    def _resize(self, size: int, needed: int) -> None:
        lengths = self._count.lengths
        self._oldest = {row: self._first(row, length) for row, length in enumerate(lengths)}
        super()._resize(size, needed)

    def _read(self, row: int, first: int, end: int) -> list[Tensor]:
        places = torch.arange(first, end, device=self.form.device) % self.size
        return [t[row, places] for t in self._by_token(self.tensors)]

    def _write(
        self, tensors: list[Tensor], size: int, row: int, first: int, tokens: Sequence[Tensor]
    ) -> None:
        places = torch.arange(first, first + tokens[0].shape[0], device=self.form.device) % size
        for tensor, values in zip(self._by_token(tensors), tokens, strict=True):
            tensor[row, places] = values
        self._oldest[row] = first

    def _grown(self, needed: int) -> int:
        most = ceil_div(max(needed, self.window), _GRANULE) * _GRANULE
        return most if self._sequences.paged else min(super()._grown(needed), most)

    def why_no_cut(self, row: int, length: int) -> str | None:
        oldest = self._first(row, self._count.lengths[row])
        if length == 0 or max(length - self.window + 1, 0) >= oldest:
            return None
        return (
            f"has a window of {self.window} and has dropped the tokens before position {oldest}; "
            "make the cache with rolling=False"
        )

    def cut(self, row: int, length: int) -> None:
        self._oldest[row] = self._first(row, self._count.lengths[row]) if length else 0
        for checkpoint in self._sequences.checkpoints:
            if length < checkpoint.length(self._count, row):
                checkpoint.saved.get(self, {}).pop(row, None)

    def restore(self, checkpoint: Checkpoint) -> None:
        for row, (first, tokens) in checkpoint.saved.get(self, {}).items():
            self._write(self.tensors, self.size, row, first, tokens)
        for row in self._oldest:
            if checkpoint.length(self._count, row) == 0:
                self._oldest[row] = 0
