"""Gathering a layer's experts, however they are stored, into two stacks."""

import functools
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.memory import allocate
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._matrix import Affine, Fusion, Matrix, errors_in
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._widening import common_scheme, widened
from qmoe.formats import QuantWeight, Scheme, restacked, tensors_of
from qmoe.functional import Weight
from qmoe.layers import Experts
from qmoe.quantization import rounded

Names = Callable[[str], list[str]]  # a name in the model -> those it may have in the checkpoint

SPELLINGS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
_MAIN_SUFFIXES = ("weight", "weight_packed", "weight_scale", "qweight", "scales", "blocks", "codes")


def locate(files: Checkpoint, modules: Iterable[str], **options: Any) -> Stored | None:
    """The first of these modules that the checkpoint has a matrix for."""
    candidates = (Stored(files, module, **options) for module in modules)
    return next((stored for stored in candidates if stored.has(*_MAIN_SUFFIXES)), None)


class ExpertStack:
    """One projection of a layer's experts, such as `gate_up_proj`, checked from the headers.

    Args:
        share: the experts to read. The headers of all are checked.
        fusion: as for `Matrix`.

    Attributes:
        scheme: one that holds them all exactly; None if they are stored in float.
    """

    def __init__(
        self,
        files: Checkpoint,
        names: Names,
        path: str,
        layer: Experts,
        matrix: str,
        share: range,
        fusion: Fusion | None = None,
    ) -> None:
        self._matrix, self._count, total = matrix, len(share), layer.num_experts
        self._parts = len(SPELLINGS[matrix][0])
        _, rows, k = layer._shapes()[matrix]
        n, bias = rows // self._parts, layer._biases()[layer.projections.index(matrix)] is not None

        modules = [name.removesuffix(".weight") for name in names(f"{path}.{matrix}".lstrip("."))]
        if fused := locate(files, modules, fused=True):
            sources = [Matrix(files, fused, (n, k), bias, total, self._parts, share, fusion)]
            self._sources = sources if share else []
        else:
            prefix, projections = _find_per_expert(files, names(path), matrix, modules[0])
            each = (f"{prefix}.{e}.{p}" for e in range(total) for p in projections)
            sources = [Matrix(files, Stored(files, name), (n, k), bias) for name in each]
            self._sources = sources[share.start * self._parts : share.stop * self._parts]

        for unread in set(sources) - set(self._sources):
            unread.skip()

        self._all, first = sources, sources[0]
        self.module, self.scheme = first.stored.module, first.scheme
        for source in {_storage(source): source for source in sources[::-1]}.values():
            if _storage(source) == _storage(first):
                continue
            self.scheme = (
                self.scheme and source.scheme and common_scheme(self.scheme, source.scheme)
            )
            if not self.scheme:
                raise ValueError(
                    f"{source.stored.module}: is {_storage(source)}, but {self.module} is "
                    f"{_storage(first)}, and no one scheme holds a layer's experts of both kinds"
                )
        self.storage = _name_without_extras(self.scheme) if self.scheme else _storage(first)
        if self.scheme and any(s.scheme and s.scheme.bits < self.scheme.bits for s in sources):
            warnings.warn(
                "some 4-bit experts are held in 8 bits, since others in their layer need that",
                stacklevel=1,
            )

    def checksum(self) -> int:
        """Of a sample of all experts."""
        return zlib.crc32(b"".join(source.sample() for source in self._all))

    def read(self, scheme: Scheme | None) -> Affine:
        """``[E, N, K]``, gate first. Floats are quantized if there is a `scheme`."""
        if self._sources[0].stored.fused and not self.scheme:
            weight, bias = self._sources[0].read_floats()
            return Affine(self._rounded(weight, scheme) if scheme else weight, bias)

        biases: list[Tensor] = []
        pieces = self._pieces(biases)
        if self.scheme or scheme:
            coded = pieces if self.scheme else self._quantized(pieces, scheme)
            stack: Weight = restacked(stacked(coded, self._count * self._parts), self._count)
        else:
            stack = _stacked_floats(pieces, self._count * self._parts)
            stack = stack.view(self._count, -1, stack.shape[-1])
        return Affine(stack, torch.cat(biases).view(self._count, -1) if biases else None)

    def _rounded(self, stack: Tensor, scheme: Scheme) -> QuantWeight:
        with errors_in(self.module):
            return rounded(self._matrix, stack, scheme)

    def _pieces(self, biases: list[Tensor]) -> Iterator[Any]:
        for source in self._sources:
            for weight, bias in source.read():
                biases += [] if bias is None else [bias]
                if self.scheme and isinstance(weight, QuantWeight):
                    weight = widened(weight, self.scheme)
                yield weight

    def _quantized(self, pieces: Iterator[Tensor], scheme: Any) -> Iterator[QuantWeight]:
        """An expert at a time, and just as `qmoe.quantize` would."""
        for parts in zip(*[pieces] * self._parts, strict=True):
            weight = restacked(self._rounded(torch.cat(parts)[None], scheme), self._parts)
            yield from map(weight.select, range(self._parts))


def _find_per_expert(
    files: Checkpoint, prefixes: list[str], matrix: str, fused: str
) -> tuple[str, tuple[str, ...]]:
    for prefix in prefixes:
        for projections in SPELLINGS[matrix]:
            if locate(files, [f"{prefix}.0.{p}" for p in projections]):
                return prefix, projections
    usual = f"{prefixes[0]}.0.{SPELLINGS[matrix][0][0]}"
    raise ValueError(f"{usual}.weight: missing from the checkpoint, and so is {fused}")


def _storage(source: Matrix) -> str:
    """What a stack has only one of. Offsets and an order can be made up where they lack."""
    if source.scheme is None:
        return str(source.stored.dtype("weight")).removeprefix("torch.")
    return _name_without_extras(source.scheme)


@functools.cache
def _name_without_extras(scheme: Scheme) -> str:
    return replace(scheme, offsets=False, ordered=False).name


def _stacked_floats(pieces: Iterator[Tensor], count: int) -> Tensor:
    for i, piece in enumerate(pieces):
        if i == 0:
            stack = allocate((count, *piece.shape), piece.dtype, "cpu", huge_pages=True)
        stack[i] = piece
    return stack


def for_kernels(weight: QuantWeight, files: Checkpoint) -> QuantWeight:
    """A matrix that a reader has decoded, as the kernels read it. A mapped one is so already."""
    return weight if files.mapped else stacked([weight], 1).select(0)


def stacked(pieces: Iterable[QuantWeight], count: int) -> QuantWeight:
    """Copy matrices into one stack as they arrive, so that each can be freed."""
    stacks: dict[str, Any] = {}
    for i, piece in enumerate(pieces):
        for name, tensor in tensors_of(piece).items():
            if name not in stacks:
                stack = allocate((count, *tensor.shape), tensor.dtype, "cpu", huge_pages=True)
                # Other pieces may lack an offset or an order. For the rest, this has all threads
                # page the stack in together; in a piece's copy they would wait on the same page.
                stacks[name] = stack.zero_()
                if name == "order":
                    stack.copy_(torch.arange(piece.in_features))
            elif tensor.dtype != stacks[name].dtype:  # some offsets are fractions
                stacks[name] = stacks[name].float()
            stacks[name][i] = tensor
    scheme = replace(piece.scheme, offsets="offset" in stacks, ordered="order" in stacks)
    return piece._replace(**stacks, scheme=scheme)
