"""AWQ's gemm layout: words packed along N, whose nibbles hold rows 0, 2, 4, 6, 1, 3, 5, 7."""

import torch
from einops import rearrange
from torch.nn.functional import pad

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import Spec, Stored, Tensors, option
from qmoe.checkpoint._readers.grouped import GroupedIntegers
from qmoe.formats import QuantWeight, Scheme


class Awq(GroupedIntegers):
    """The reader of AWQ checkpoints."""

    widths = (4,)

    def __init__(self, options: Json) -> None:
        super().__init__({"sym": False} | options)
        for key in ("version", "format", "checkpoint_format"):
            option(options, key, ["gemm", "GEMM"], "gemm")
        if options.get("backend") == "llm-awq":  # to transformers, that outranks the version
            raise ValueError("quantization with backend = 'llm-awq' is not supported")

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        codes = Spec((k, base.words_for(n, scheme)), [torch.int32])
        return super().specs(stored, scheme, n, k) | {"qweight": codes}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        # Pairing neighbours along K before the transposition halves what it has to move.
        data = pad(tensors["qweight"].view(torch.uint8), (0, 0, 0, k % 2))
        even, odd = data[0::2], data[1::2]
        pairs = [(even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)]
        codes = rearrange(pairs, "half k (word a b) -> (word b half a) k", a=2, b=2)[:n]
        zeros = base.values_from_words(tensors["qzeros"], scheme, 8 * base.words_for(n, scheme))
        zeros = rearrange(zeros, "g (word odd i) -> (word i odd) g", odd=2, i=4)[:n]
        weight = QuantWeight(codes, tensors["scales"].T, None, scheme, k)
        return base.with_any_zero_points(weight, zeros)
