"""NVIDIA ModelOpt: NVFP4, and the FP8 layers that a mixed checkpoint has beside it."""

import torch

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers.base import SCALAR, Reader, Spec, Stored, Tensors, option, spread_rows
from qmoe.formats import QuantWeight, Scheme, layout


class ModelOpt(Reader):
    """The reader of ModelOpt checkpoints."""

    unneeded = ("input_scale",)

    def __init__(self, options: Json) -> None:
        options = options.get("quantization", options)  # as the side file has them
        option(options, "quant_algo", ["NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "FP8"])
        option(options, "group_size", [16], 16)

    def scheme(self, stored: Stored) -> Scheme | None:
        if not (stored.has("weight_scale", "weight_scale_2") or stored.has_codes):
            return None
        if stored.dtype("weight") == torch.float8_e4m3fn:
            return Scheme(weights="fp8", scale_dtype=stored.scale_dtype("weight_scale"))
        return Scheme.parse("nvfp4")

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        dtype, width, groups = layout(scheme, k)
        specs = {"weight": Spec((n, width), [dtype])}
        if not scheme.coding.row_scale:
            return specs | {"weight_scale": SCALAR}
        return specs | {
            "weight_scale": Spec((n, groups), [scheme.scale_dtype]),
            "weight_scale_2": SCALAR,
        }

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        codes, scale = tensors["weight"], tensors["weight_scale"]
        if not scheme.coding.row_scale:
            return QuantWeight(codes, spread_rows(scale, n), None, scheme, k)
        row_scale = spread_rows(tensors["weight_scale_2"].float(), n)
        return QuantWeight(codes, scale, None, scheme, k, row_scale)
