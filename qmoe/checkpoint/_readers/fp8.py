"""FP8 as DeepSeek and Qwen publish it: E4M3 with a scale for each block, or for each tensor."""

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import SCALAR, Reader, Spec, Stored, Tensors, option
from qmoe.formats import QuantWeight, Scheme, decode_e8m0

_EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)


def _scale_suffix(stored: Stored) -> str:
    """Despite the first one's name, both multiply."""
    return "weight_scale" if stored.has("weight_scale") else "weight_scale_inv"


class Fp8(Reader):
    """The reader of checkpoints whose `quant_method` is "fp8"."""

    unneeded = ("input_scale", "activation_scale")

    def __init__(self, options: Json) -> None:
        option(options, "fmt", ["e4m3"], "e4m3")
        option(options, "expert_dtype", ["fp8"], "fp8")
        sizes = options.get("weight_block_size")
        self._rows, self._columns = (0, 0) if sizes is None else base.block_size(sizes)

    def scheme(self, stored: Stored) -> Scheme | None:
        suffix = _scale_suffix(stored)
        if not (stored.has(suffix) or stored.has_codes):
            return None
        exponents = stored.dtype(suffix) in _EXPONENTS  # of which bf16 holds every one
        dtype = torch.bfloat16 if exponents else stored.scale_dtype(suffix)
        return Scheme(weights="fp8", group_size=self._columns, scale_dtype=dtype)

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        scale = SCALAR
        if self._rows:
            if stored.fused and stored.module.endswith("gate_up_proj") and n // 2 % self._rows:
                raise ValueError(
                    f"{stored.module}: blocks of {self._rows} rows do not divide "
                    f"the gate's {n // 2}, so the file does not tell where those of up begin"
                )
            blocks = ceil_div(n, self._rows), ceil_div(k, self._columns)
            scale = Spec(blocks, (*FLOATS, *_EXPONENTS))
        return {"weight": Spec((n, k), [torch.float8_e4m3fn]), _scale_suffix(stored): scale}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        scale = tensors[_scale_suffix(stored)]
        if scale.dtype in _EXPONENTS:
            scale = decode_e8m0(scale.view(torch.uint8)).bfloat16()
        return QuantWeight(
            tensors["weight"], base.spread_rows(scale, n, self._rows), None, scheme, k
        )
