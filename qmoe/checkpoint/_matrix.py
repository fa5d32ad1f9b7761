"""One stored projection: checked from the headers at once, and read when it is wanted."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, prefixed
from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._readers.base import Spec, Stored
from qmoe.checkpoint._tensors import is_finite
from qmoe.formats import QuantWeight, map_tensors, tensors_of
from qmoe.functional import Weight, gate_first

_LARGEST_E8M0 = 252  # times a larger one, fp4's 6 is beyond fp32


class Affine(NamedTuple):
    """A projection's weight and its bias."""

    weight: Weight
    bias: Tensor | None


class Fusion(NamedTuple):
    """How a stack of experts is arranged: as ``[E, K, N]``, or with gate and up alternating."""

    transposed: bool = False
    interleaved: bool = False


def errors_in(module: str) -> AbstractContextManager[None]:
    """An error that starts with a tensor's suffix gets the module's name before that."""
    return prefixed(f"{module}.")


class Matrix:
    """A stored ``[n, k]`` projection, or if fused `parts` of them (gate, up) for each expert.

    Args:
        share: the only experts to read of a fused one.
        fusion: of a fused one; by default as the checkpoint's family has it.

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
        share: range | None = None,
        fusion: Fusion | None = None,
    ) -> None:
        self.files, self.stored, self.scheme = files, stored, files.scheme(stored)
        self._bias, self._experts, self._parts = bias, experts, parts
        self._share, self._count = share, experts if share is None else len(share)
        family, self._reader = files.family, files.reader if self.scheme else None
        fusion = fusion or (Fusion(family.transposed, family.interleaved) if family else Fusion())
        self._transposed = stored.fused and fusion.transposed and stored.has("weight")
        self._interleaved = parts == 2 and (files.method == "mxfp4" or fusion.interleaved)
        # How many matrices were coded apart and then joined, tensor by tensor.
        self._joined = parts if self._reader and self._reader.codes_parts_apart else 1
        self._shape = parts // self._joined * shape[0], shape[1]
        if self._transposed and self._reader and self._reader.codes_parts_apart:
            raise ValueError(
                f"{stored.module}: unpacked {files.method} stacks of this family are not read"
            )

        self._specs = {"weight": Spec(self._shape)}
        if self.scheme and self._reader:
            self._specs = self._reader.specs(stored, self.scheme, *self._shape)
            for suffix in self._reader.unneeded:
                if suffix not in self._specs and stored.has(suffix):
                    files.skip(stored.name(suffix))
        if self._transposed and self.scheme and self.scheme.group_size:
            self._check_groups_run_along_inputs(self.scheme.group_size)
        for suffix, spec in self._specs.items():
            self._claim(stored.name(suffix), spec)
        # Some producers write a bias of zeros where the model has none.
        if stored.has("bias") or (bias and "quant_bias" not in self._specs):
            rows = parts * shape[0]
            files.claim(stored.name("bias"), (experts, rows) if stored.fused else (rows,), FLOATS)

    def _check_groups_run_along_inputs(self, size: int) -> None:
        """For some schemes ModelOpt groups the last dimension even of an ``[E, K, N]`` stack."""
        if size > 1 and self.stored.has("weight_scale"):
            shape, k = self.stored.shape("weight_scale"), self._shape[1]
            if len(shape) == 3 and shape[1] == k:
                raise ValueError(
                    f"{self.stored.module}: has groups that run along its outputs, and qmoe's run "
                    "along the inputs; use a checkpoint in NVFP4, or in FP8 without groups"
                )

    def _claim(self, name: str, spec: Spec) -> None:
        shape = (self._joined * spec.shape[0], *spec.shape[1:])
        shape = shape[::-1] if self._transposed else shape
        shape = (self._experts, *shape) if self.stored.fused else shape
        if spec.per_tensor:
            copies = math.prod(self.files.shape(name)) / math.prod(spec.shape)
            parts = self._joined if self._interleaved else self._parts
            if copies in (1, self._experts, self._experts * parts):
                shape = self.files.shape(name)
        self.files.claim(name, shape, spec.dtypes)

    def _read_stack(self, suffix: str) -> Tensor:
        """With a first dimension that counts the matrices as they were coded."""
        spec, name = self._specs[suffix], self.stored.name(suffix)
        if spec.per_tensor:
            tensor, count = self.files.read_finite(name), self._experts * self._joined
            copies = min(tensor.numel() // math.prod(spec.shape), count)
            tensor = tensor.reshape(copies, -1).repeat_interleave(count // copies, dim=0)
            return tensor[self._share.start * self._joined :] if self._share else tensor
        tensor = self.files.read_finite(name, self._share)
        tensor = tensor.mT if self._transposed and tensor.ndim == 3 else tensor
        return tensor.reshape(self._count * self._joined, *spec.shape)

    def _read_bias(self) -> Tensor | None:
        """``[experts, parts * n]``."""
        if not self.stored.has("bias"):
            return None
        bias = self.files.read_finite(self.stored.name("bias"), self._share)
        return self._gate_first(bias.view(self._count, -1))

    def _gate_first(self, stack: Tensor) -> Tensor:
        return gate_first(stack) if self._interleaved else stack

    def sample(self) -> bytes:
        """A little of each expert's weights, shared out or not, to tell checkpoints apart by."""
        largest = max(map(self.stored.name, self._specs), key=self.files.nbytes)
        return self.files.sample(largest, self._experts)

    def skip(self) -> None:
        for suffix in filter(self.stored.has, (*self._specs, "bias")):
            self.files.skip(self.stored.name(suffix))

    def read_floats(self) -> tuple[Tensor, Tensor | None]:
        """``[experts, parts * n, k]`` of a float matrix, and its bias."""
        weight = self._gate_first(self._read_stack("weight")).contiguous()
        return weight, self._checked_bias(self._read_bias())

    def read(self) -> Iterator[Affine]:
        """Each ``[n, k]`` in turn: an expert's gate, then its up."""
        bias = self._read_bias()
        for i, (weight, folded) in enumerate(self._decoded()):
            own = None if bias is None else bias.view(self._count * self._parts, -1)[i]
            yield Affine(weight, self._checked_bias(own if folded is None else folded))

    def _decoded(self) -> Iterator[Affine]:
        if not (self.scheme and self._reader):
            for weight in self._gate_first(self._read_stack("weight")):
                yield from (Affine(part, None) for part in weight.chunk(self._parts))
            return
        stacks = {suffix: self._read_stack(suffix) for suffix in self._specs}
        for i in range(self._count * self._joined):
            tensors = {suffix: stack[i] for suffix, stack in stacks.items()}
            with errors_in(self.stored.module):
                whole = self._reader.decode(self.stored, tensors, self.scheme, *self._shape)
                check_values(whole)
            if self._joined == self._parts:
                yield Affine(whole, self._reader.folded_bias(tensors))
            else:
                yield from (Affine(self._half(whole, which), None) for which in range(2))

    def _half(self, weight: QuantWeight, which: int) -> QuantWeight:
        def rows(tensor: Tensor) -> Tensor:
            if len(tensor) == 1:  # an input map that serves both
                return tensor
            return tensor[which::2] if self._interleaved else tensor.chunk(2)[which]

        return map_tensors(weight, rows)

    def _checked_bias(self, bias: Tensor | None) -> Tensor | None:
        if not self._bias and bias is not None and bias.any():
            raise ValueError(f"{self.stored.name('bias')}: in the checkpoint but not in the model")
        return bias if self._bias else None


def equal_weights(a: Weight, b: Weight) -> bool:
    """Whether two floats have the same values, or two quantized weights the same tensors."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and a.equal(b.to(a.dtype))
    pairs = zip(tensors_of(a).values(), tensors_of(b).values(), strict=False)
    return a.scheme == b.scheme and all(x.equal(y) for x, y in pairs)


def check_order(weight: QuantWeight) -> None:
    if (order := weight.order) is not None:
        channels = torch.arange(weight.in_features, device=order.device)
        if (order.sort().values != channels).any():
            raise ValueError(f"order: expected each of the {weight.in_features} channels once")


def check_values(weight: QuantWeight) -> None:
    """What was finite as it was stored, or was stored as integers, may still stand for NaN."""
    overflows = weight.scale.dtype == torch.uint8 and weight.scale.max() > _LARGEST_E8M0
    if overflows or not all(
        is_finite(t) for t in (weight.scale, weight.row_scale) if t is not None
    ):
        raise ValueError("scale: stands for NaN or infinity")
    check_order(weight)
    if weight.scheme.weights == "hif8":
        codes = weight.codes
        if ((codes == 0x80) | (codes & 0x7F == 0x6F)).any():
            raise ValueError("codes: holds NaN or infinity")
