"""A kernel call that is packed once, and made again on other tensors of the same signature."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

# What torch.compile's own code allocates with: it skips the dispatcher and argument parsing.
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from qmoe._runtime.memory import LARGE, new_result
from qmoe.kernels._arguments import is_constant
from qmoe.kernels._backend import current_library
from qmoe.kernels.cpu import _library as library
from qmoe.kernels.cpu._tape import Tape

_ON_CPU = torch.empty(0, device="cpu")


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    if like.nbytes >= LARGE:
        return functools.partial(new_result, _ON_CPU, like.shape, like.dtype)
    return functools.partial(_empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)


class PreparedCall:
    """A packed struct, and the places in it of the arguments' and the results' addresses."""

    __slots__ = ("_fields", "_kernel", "_library", "_places", "_results")

    def __init__(
        self, kernel: str, fields: array[int], places: list[int], results: Sequence[Tensor]
    ) -> None:
        self._library, self._kernel, self._fields = current_library(), kernel, fields
        self._places = places[len(results) :]
        self._results = list(zip(places, map(_allocator, results), strict=False))

    def run(self, addresses: list[int]) -> Tensor | tuple[Tensor, ...] | None:
        """Make new results from the arguments at `addresses`."""
        fields, results = self._fields[:], []
        for place, address in zip(self._places, addresses):  # noqa: B905 (strict= is slow)
            fields[place] = address
        for place, allocate in self._results:
            results.append(result := allocate())
            fields[place] = result.data_ptr()
        library.run(self._library, self._kernel, fields.tobytes())
        return results[0] if len(results) == 1 else tuple(results) or None


class CallObserver(Tape):
    """A tape that runs each call at once, and notes what it was given."""

    def __init__(self) -> None:
        self._seen: list[tuple[str, bytes, list[Tensor]]] = []

    def append(self, kernel: str, arguments: bytes, tensors: Iterable[Tensor]) -> None:
        library.run(current_library(), kernel, arguments)
        self._seen.append((kernel, arguments, list(tensors)))

    def prepare(self, addresses: list[int], results: Sequence[Tensor]) -> PreparedCall | None:
        """If there was one call, and it pointed to just these, once each, and to constants.

        Any other tensor is a copy or a temporary, which only the op's own code can make again.
        """
        if len(self._seen) != 1 or not isinstance(current_library(), ctypes.CDLL):
            return None
        # Of large results, it can make only those that lie in `new_result`'s own memory.
        if any(t.nbytes >= LARGE and t.untyped_storage().resizable() for t in results):
            return None
        kernel, arguments, tensors = self._seen[0]
        fields, known = array("q", arguments), [*map(torch.Tensor.data_ptr, results), *addresses]
        used = [t.data_ptr() for t in tensors if not is_constant(t)]
        if sorted(used) != sorted(known) or any(fields.count(address) != 1 for address in known):
            return None
        return PreparedCall(kernel, fields, list(map(fields.index, known)), results)
