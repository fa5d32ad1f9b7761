"""The stacks of experts in a folder for mapping, which are stored as the kernels read them.

A stack is a module such as `experts.gate_up_proj`. It has a `QuantWeight`'s tensors under their own
names or else `floats`, and may have a `bias`. All count the experts in their first dimension, and
the gate's rows come first in every family.
"""

import zlib
from typing import Any

from torch import Tensor

from qmoe.checkpoint._checkpoint import Checkpoint
from qmoe.checkpoint._matrix import Affine, Fusion, check_order, check_values, errors_in
from qmoe.checkpoint._readers.base import Spec, Stored
from qmoe.checkpoint._readers.native import Native, native_specs
from qmoe.checkpoint._stacks import SPELLINGS, ExpertStack, Names
from qmoe.checkpoint._tensors import check_finite
from qmoe.formats import QuantWeight, Scheme
from qmoe.functional import Weight
from qmoe.layers import Experts
from qmoe.quantization import rounded


def whole_stack(module: str, stack: Weight, bias: Tensor | None) -> dict[str, Weight]:
    """A checkpoint's contents for one projection of a layer's experts."""
    contents = {f"{module}.floats" if isinstance(stack, Tensor) else module: stack}
    return contents if bias is None else contents | {f"{module}.bias": bias}


def is_whole_stack(files: Checkpoint, module: str) -> bool:
    """Whether `whole_stack` wrote this module."""
    mains = (name for name in (f"{module}.codes", f"{module}.floats") if name in files)
    # Not by the config's layout: without it they would pass for a family's own, interleaved ones.
    return isinstance(files.reader, Native) and any(len(files.shape(name)) == 3 for name in mains)


def open_stack(
    files: Checkpoint,
    names: Names,
    path: str,
    layer: Experts,
    matrix: str,
    share: range,
    fusion: Fusion | None = None,
) -> "ExpertStack | WholeStack":
    """One projection of a layer's experts, however it is stored. See `ExpertStack`."""
    for module in (f"{prefix}.{matrix}" for prefix in names(path)):
        if is_whole_stack(files, module):
            return WholeStack(files, module, layer, matrix, share)
    return ExpertStack(files, names, path, layer, matrix, share, fusion)


class WholeStack:
    """As `ExpertStack`, for one that needs no gathering."""

    def __init__(
        self, files: Checkpoint, module: str, layer: Experts, matrix: str, share: range
    ) -> None:
        self._files, self._matrix, self._share = files, matrix, share
        stored = Stored(files, module)
        self.module, self.scheme = module, files.scheme(stored)
        self._count, n, self._k = layer._shapes()[matrix]

        specs = {"floats": Spec((n, self._k))}
        if self.scheme:
            maps = filter(stored.has, ("order", "input_scale"))
            apart = any(stored.shape(suffix)[1:2] == (2,) for suffix in maps)
            specs = native_specs(self.scheme, n, self._k, len(SPELLINGS[matrix][0]) if apart else 1)
        if layer._biases()[layer.projections.index(matrix)] is not None:
            specs["bias"] = Spec((n,))
        self._names = {suffix: stored.name(suffix) for suffix in specs}
        for suffix, spec in specs.items():
            files.claim(self._names[suffix], (self._count, *spec.shape), spec.dtypes)
            if not share:
                files.skip(self._names[suffix])
        self.storage = str(self.scheme or stored.dtype("floats"))

    def checksum(self) -> int:
        """Of a sample of all experts."""
        main = self._names["codes" if self.scheme else "floats"]
        return zlib.crc32(self._files.sample(main, self._count))

    def read(self, scheme: Scheme | None) -> Affine:
        """``[E, N, K]``, gate first. Floats are quantized if there is a `scheme`."""
        fields: dict[str, Any] = {suffix: self._read(suffix) for suffix in self._names}
        bias = fields.pop("bias", None)
        with errors_in(self.module):
            if not self.scheme:
                stack = fields["floats"]
                return Affine(rounded(self._matrix, stack, scheme) if scheme else stack, bias)
            fields = {"offset": None} | fields
            weight = QuantWeight(**fields, scheme=self.scheme, in_features=self._k)
            (check_order if self._files.mapped else check_values)(weight)
        return Affine(weight, bias)

    def _read(self, suffix: str) -> Tensor:
        tensor = self._files.read_rows(name := self._names[suffix], self._share)
        # To check a mapped stack's weights would be to read every expert. Saving has checked them.
        if not self._files.mapped or suffix in ("bias", "input_scale", "input_offset"):
            check_finite(name, tensor)
        return tensor
