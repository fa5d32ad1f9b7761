"""An op's launches on a GPU, worked out once and made again on tensors of the same signature."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels._arguments import is_constant

_ALIGNMENT = 16  # bytes. Triton compiles another kernel for an address that is no multiple of it.
_SCRATCH_ALIGNMENT = 256

_Arguments = Callable[[list[Any]], tuple[Any, ...]]

observing: ContextVar[LaunchObserver | None] = ContextVar("qmoe_launches", default=None)


class MisalignedError(Exception):
    """An argument needs other kernels than those that were prepared."""


class Launch(NamedTuple):
    """A compiled Triton kernel, and all of its arguments, which may be in tuples one deep."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


class LaunchObserver:
    """Notes the launches of an op, and the memory that it takes for use between them."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.scratch: list[Tensor] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        token = observing.set(self)
        try:
            yield
        finally:
            observing.reset(token)

    def prepare(self, addresses: list[int], results: Sequence[Tensor]) -> PreparedLaunches | None:
        """If the kernels filled the results, and met only those, scratch, arguments and constants.

        Any other tensor is a copy that torch made, and only the op's own code can make it again.
        """
        own = [t.data_ptr() for t in (*results, *self.scratch)]
        known, unused = [*own, *addresses], {*own, *addresses}
        if len(unused) < len(known) or not _is_aligned(addresses):
            return None
        if not self.launches or any(launch.kernel is None for launch in self.launches):
            return None  # Triton's interpreter compiles nothing
        fixed: list[Any] = []

        def place(value: Any) -> Any:
            """Its index in a list of the addresses followed by `fixed`; for a tuple, theirs."""
            if isinstance(value, tuple):
                return list(map(place, value))
            if isinstance(value, Tensor) and not is_constant(value):
                unused.discard(value.data_ptr())
                return known.index(value.data_ptr())
            fixed.append(value)
            return len(known) + len(fixed) - 1

        try:
            launches = [(k[grid], _gatherer(place(args))) for k, grid, args in self.launches]
        except ValueError:
            return None
        like = self.launches[0].arguments[0]
        return None if unused else PreparedLaunches(launches, fixed, like, results, self.scratch)


def _is_aligned(addresses: list[int]) -> bool:
    return not functools.reduce(operator.or_, addresses, 0) % _ALIGNMENT


def _gatherer(places: list[Any]) -> _Arguments:
    """What picks a kernel's arguments out of a list, with a few calls and no loop over them."""
    nested = [(i, _gatherer(inner)) for i, inner in enumerate(places) if isinstance(inner, list)]
    flat = operator.itemgetter(*(0 if isinstance(place, list) else place for place in places))
    if not nested:
        return flat

    def gather(values: list[Any]) -> tuple[Any, ...]:
        arguments = list(flat(values))
        for i, inner in nested:
            arguments[i] = inner(values)
        return tuple(arguments)

    return gather


class PreparedLaunches:
    """Launches that need only new addresses. Triton's launchers take those as plain ints."""

    def __init__(
        self,
        launches: list[tuple[Callable[..., None], _Arguments]],
        fixed: list[Any],
        like: Tensor,
        results: Sequence[Tensor],
        scratch: Sequence[Tensor],
    ) -> None:
        self._launches, self._fixed, self._device = launches, fixed, like.device
        self._card = like.get_device()
        self._results = [(result.shape, result.dtype) for result in results]
        self._offsets, self._scratch_bytes = [], 0
        for tensor in scratch:
            self._offsets.append(self._scratch_bytes)
            self._scratch_bytes += ceil_div(tensor.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

    def run(self, addresses: list[int]) -> Tensor | tuple[Tensor, ...] | None:
        """Make new results from the arguments at `addresses`."""
        if not _is_aligned(addresses):
            raise MisalignedError
        device = self._device
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._results]
        values = [result.data_ptr() for result in results]
        if self._offsets:  # torch hands it out again only to later work on this stream
            memory = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            start = memory.data_ptr()
            values += [start + offset for offset in self._offsets]
        values += addresses
        values += self._fixed
        with torch.cuda.device(self._card):
            for run, gather in self._launches:
                run(*gather(values))
        return results[0] if len(results) == 1 else tuple(results) or None
