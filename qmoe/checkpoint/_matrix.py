"""One stored projection: checked from the headers at once, and read when it is wanted."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._readers.base import Spec, Stored, Tensors
from qmoe.checkpoint._tensors import is_finite
from qmoe.formats._weight import QuantWeight
from qmoe.functional._weights import Weight


class Affine(NamedTuple):
    weight: Weight
    bias: Tensor | None


@contextlib.contextmanager
def blaming(module: str) -> Iterator[None]:
    """An error that starts with a tensor's suffix gets the module's name before that."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{module}.{error}") from error


class Matrix:
    """``[n, k]``, or if it is fused one for each of `experts`, with `parts` runs of rows.

    Attributes:
        scheme: None if it is stored in float.
    """

    def __init__(
        self,
        files: Checkpoint,
        stored: Stored,
        shape: tuple[int, int],
        bias: bool,
        experts: int = 1,
        parts: int = 1,
    ) -> None:
        self.files, self.stored, self.shape = files, stored, shape
        self.scheme = files.scheme(stored)
        self._bias, self._experts, self._parts = bias, experts, parts
        turns = stored.fused and files.family is not None and files.family.transposed
        self._transposed = turns and stored.has("weight")

        self._specs = {"weight": Spec(shape)}
        if self.scheme and files.reader:
            self._specs = files.reader.specs(stored, self.scheme, *shape)
            for suffix in files.reader.unneeded:
                if suffix not in self._specs and stored.has(suffix):
                    files.skip(stored.name(suffix))
        # Some producers write a bias of zeros where the model has none.
        if stored.has("bias") or (bias and "quant_bias" not in self._specs):
            self._specs["bias"] = Spec(shape[:1])
        for suffix, spec in self._specs.items():
            self._claim(stored.name(suffix), spec)

    def _claim(self, name: str, spec: Spec) -> None:
        shape = spec.shape[::-1] if self._transposed else spec.shape
        shape = (self._experts, *shape) if self.stored.fused else shape
        if spec.per_tensor:
            copies = math.prod(self.files.shape(name)) / math.prod(spec.shape)
            if copies in (1, self._experts, self._experts * self._parts):
                shape = self.files.shape(name)
        self.files.claim(name, shape, spec.dtypes)

    def _read_stacks(self) -> Tensors:
        """Each tensor as ``[experts, ...]``."""
        stacks = {}
        for suffix, spec in self._specs.items():
            tensor = self.files.read_finite(self.stored.name(suffix))
            if spec.per_tensor:
                shared = tensor.numel() == math.prod(spec.shape)
                tensor = tensor.reshape(1 if shared else self._experts, -1).expand(
                    self._experts, -1
                )
            elif not self.stored.fused:
                tensor = tensor[None]
            elif self._transposed and tensor.ndim == 3:
                tensor = tensor.mT
            stacks[suffix] = tensor
        return stacks

    def read_floats(self) -> Affine:
        """``[experts, n, k]`` of a float matrix."""
        stacks = self._read_stacks()
        return Affine(stacks["weight"], self._wanted(stacks.get("bias")))

    def read(self) -> Iterator[Affine]:
        """``[n, k]`` for each expert in turn."""
        stacks, reader = self._read_stacks(), self.files.reader
        for e in range(self._experts):
            tensors = {suffix: stack[e] for suffix, stack in stacks.items()}
            bias = tensors.pop("bias", None)
            if not (self.scheme and reader):
                yield Affine(tensors["weight"], self._wanted(bias))
                continue
            with blaming(self.stored.module):
                weight = reader.decode(self.stored, tensors, self.scheme, *self.shape)
                _check_values(weight)
            folded = reader.folded_bias(tensors)
            yield Affine(weight, self._wanted(bias if folded is None else folded))

    def _wanted(self, bias: Tensor | None) -> Tensor | None:
        if not self._bias and bias is not None and bias.any():
            raise ValueError(f"{self.stored.name('bias')}: in the checkpoint but not in the model")
        return bias if self._bias else None


def _check_values(weight: QuantWeight) -> None:
    """What was finite as it was stored, or was stored as integers, may still stand for NaN."""
    scale = weight.scale
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    if not all(is_finite(t) for t in (scale, weight.row_scale) if t is not None):
        raise ValueError("scale: stands for NaN or infinity")
    if weight.scheme.weights == "hif8":
        codes = weight.codes
        if ((codes == 0x80) | (codes & 0x7F == 0x6F)).any():
            raise ValueError("codes: holds NaN or infinity")
