"""qmoe's own format, for weights that compressed-tensors cannot hold: their tensors as they are."""

import re
from typing import Any

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe.checkpoint._readers.base import Reader, Spec, Stored, Tensors, option
from qmoe.formats import QuantWeight, Scheme, tensor_specs

MMAP = "mmap"  # the target of a save, and the layout that its config names


def native_specs(scheme: Scheme, n: int, k: int, parts: int = 1) -> dict[str, Spec]:
    return {
        name: Spec(shape, [dtype, *FLOATS] if name == "offset" else [dtype])
        for name, (shape, dtype) in tensor_specs(scheme, n, k, parts).items()
    }


class Native(Reader):
    """The reader of folders that `qmoe.save` wrote in its own format."""

    adds_biases = True

    def __init__(self, options: Json) -> None:
        self.mappable = option(options, "layout", (None, MMAP)) == MMAP
        self.only_floats = not options["schemes"]
        self._patterns = [
            (re.compile(target.removeprefix("re:")), Scheme.parse(name))
            for name, targets in options["schemes"].items()
            for target in targets
        ]

    def scheme(self, stored: Stored) -> Scheme | None:
        if not stored.has("codes", "scale"):
            return None
        for pattern, scheme in self._patterns:
            if pattern.match(stored.module):
                return scheme
        raise ValueError(f"{stored.module}: is quantized, but config.json gives it no scheme")

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        return native_specs(scheme, n, k)

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        fields: dict[str, Any] = {"offset": None, **tensors}
        return QuantWeight(**fields, scheme=scheme, in_features=k)
