"""GPTQ: words packed along K, and unsigned zero points packed along N."""

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import INDICES
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import Spec, Stored, Tensors, option
from qmoe.checkpoint._readers.grouped import GroupedIntegers
from qmoe.formats import QuantWeight, Scheme


class Gptq(GroupedIntegers):
    """The reader of GPTQ checkpoints, with either version's zero points."""

    widths = (4, 8)

    def __init__(self, options: Json) -> None:
        super().__init__(options)
        option(options, "method", ["gptq"], "gptq")
        option(options, "pack_dtype", ["int32"], "int32")
        option(options, "is_marlin_format", [False], False)
        keys = [key for key in ("format", "checkpoint_format") if options.get(key)]
        versions = {option(options, key, ["gptq", "gptq_v2"]) for key in keys}
        if len(versions) > 1:
            raise ValueError("format and checkpoint_format disagree, so zero points are unknown")
        self._v1 = versions != {"gptq_v2"}
        self._said_symmetric = options.get("sym") is True
        self._needs_index = bool(options.get("desc_act")) and not options.get("static_groups")

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        specs = super().specs(stored, scheme, n, k)
        specs["qweight"] = Spec((base.words_for(k, scheme), n), [torch.int32])
        if stored.has("g_idx") or self._needs_index:
            specs["g_idx"] = Spec((k,), INDICES)
        return specs

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        zeros = tensors["qzeros"]
        if self._v1:
            # One was taken from every field at once, so a 0 has borrowed from its neighbour.
            zeros = zeros + sum(1 << bit for bit in range(0, 32, scheme.bits))
        codes = base.codes_from_words(tensors["qweight"].T, scheme, k)
        weight = QuantWeight(codes, tensors["scales"].T, None, scheme, k)
        zeros = base.values_from_words(zeros, scheme, n).T
        if self._said_symmetric and not scheme.offsets and zeros.min() == zeros.max() != 0:
            raise ValueError(
                f"qzeros: as {'v1' if self._v1 else 'v2'} they are all {int(zeros.max()):+} "
                "from the middle, though the config says sym; its checkpoint_format may be wrong"
            )
        weight = base.with_any_zero_points(weight, zeros)
        return base.with_group_index(weight, tensors.get("g_idx"))
