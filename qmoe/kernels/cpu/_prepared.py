"""A kernel call that is packed once, and made again on other tensors of the same signature."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# What torch.compile's own code allocates with: it skips the dispatcher and argument parsing.
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from qmoe.kernels._arguments import is_constant
from qmoe.kernels._backend import current_library
from qmoe.kernels.cpu import _library as library
from qmoe.kernels.cpu._tape import Tape

# Larger results need `new_result`'s memory, and their kernel's time hides Python's.
_LARGEST_RESULT = 1 << 18


class PreparedCall:
    """A packed struct, and the places in it of the arguments' and the results' addresses."""

    __slots__ = ("_fields", "_kernel", "_library", "_places", "_results")

    def __init__(
        self, kernel: str, fields: array[int], places: list[int], results: Sequence[Tensor]
    ) -> None:
        self._library, self._kernel, self._fields = current_library(), kernel, fields
        self._places = places[len(results) :]
        self._results = [
            (place, tuple(result.shape), result.stride(), result.dtype)
            for place, result in zip(places, results, strict=False)
        ]

    def run(self, addresses: list[int]) -> Tensor | tuple[Tensor, ...] | None:
        """Make new results from the arguments at `addresses`."""
        fields, results = self._fields[:], []
        for place, address in zip(self._places, addresses):  # noqa: B905 (strict= is slow)
            fields[place] = address
        for place, shape, strides, dtype in self._results:
            results.append(result := _empty_strided_cpu(shape, strides, dtype))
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
        if any(result.nbytes >= _LARGEST_RESULT for result in results):
            return None
        kernel, arguments, tensors = self._seen[0]
        fields, known = array("q", arguments), [*map(torch.Tensor.data_ptr, results), *addresses]
        used = [t.data_ptr() for t in tensors if not is_constant(t)]
        if sorted(used) != sorted(known) or any(fields.count(address) != 1 for address in known):
            return None
        return PreparedCall(kernel, fields, list(map(fields.index, known)), results)
