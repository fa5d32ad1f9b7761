"""gpt-oss's MXFP4: blocks of sixteen bytes, each with a power of two."""

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._readers.base import Reader, Spec, Stored, Tensors
from qmoe.formats import QuantWeight, Scheme


class GptOssMxfp4(Reader):
    """The reader of gpt-oss's published experts."""

    def __init__(self, options: Json) -> None:
        pass

    def scheme(self, stored: Stored) -> Scheme | None:
        return Scheme.parse("mxfp4") if stored.has("blocks", "scales") else None

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        blocks = n, ceil_div(k, 32)
        return {"blocks": Spec((*blocks, 16), [torch.uint8]), "scales": Spec(blocks, [torch.uint8])}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        codes = tensors["blocks"].flatten(1)[:, : ceil_div(k, 2)]
        return QuantWeight(codes, tensors["scales"], None, scheme, k)
