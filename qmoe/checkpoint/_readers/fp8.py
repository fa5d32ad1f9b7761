"""E4M3 with a scale for each tensor, channel or block, as DeepSeek and Qwen publish it."""

import math

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import SCALAR, Reader, Spec, Stored, Tensors, option
from qmoe.formats import QuantWeight, Scheme

MX_BLOCK = (1, 32)


def scale_suffix(stored: Stored) -> str:
    """Despite the second one's name, all multiply, unless the config says otherwise."""
    bare = ["scale"] if stored.has_codes else []  # DeepSeek-V4's
    return next(filter(stored.has, ["weight_scale", "weight_scale_inv", *bare]), "weight_scale_inv")


def _is_fp4(stored: Stored) -> bool:
    """DeepSeek-V4's experts are MXFP4, with two codes in each int8."""
    packed = stored.has("weight") and stored.dtype("weight") == torch.int8
    return packed and stored.dtype(scale_suffix(stored)) in base.EXPONENTS


class Fp8(Reader):
    """The reader of checkpoints whose `quant_method` is "fp8" or "mxfp8", and of others' FP8."""

    unneeded: tuple[str, ...] = ("input_scale", "activation_scale")

    def __init__(self, options: Json) -> None:
        option(options, "fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
        option(options, "expert_dtype", ["fp8", "fp4"], "fp8")
        option(options, "store_dtype", ["fp8"], "fp8")
        option(options, "moe_quant_algo", [None])
        # GPTQModel's scales have the name of DeepSeek's, but are their reciprocals.
        self._divides = bool(option(options, "weight_scale_semantics", [None, "inverse"]))
        sizes = options.get("weight_block_size")
        self._declared = None if sizes is None else base.block_size(sizes)

    def block(self, stored: Stored) -> tuple[int, int] | None:
        """The rows and columns that share a scale; None for a whole tensor or channel."""
        if stored.kind == "Embedding" and math.prod(stored.shape(scale_suffix(stored))) == 1:
            return None
        exponents = stored.dtype(scale_suffix(stored)) in base.EXPONENTS
        return self._declared or (MX_BLOCK if exponents else None)

    def scheme(self, stored: Stored) -> Scheme | None:
        suffix = scale_suffix(stored)
        if not (stored.has(suffix) or stored.has_codes):
            return None
        if _is_fp4(stored):
            return Scheme.parse("mxfp4")
        dtype = torch.float32 if self._divides else stored.fp8_scale_dtype(suffix)
        return Scheme(
            weights="fp8", group_size=(self.block(stored) or (0, 0))[1], scale_dtype=dtype
        )

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        suffix, scale = scale_suffix(stored), SCALAR
        if scheme.weights == "mxfp4":
            scale = Spec((n, ceil_div(k, scheme.group_size)), base.EXPONENTS)
            return {"weight": Spec((n, ceil_div(k, 2)), [torch.int8]), suffix: scale}
        shape = stored.shape(suffix)[stored.fused :]
        if block := self.block(stored):
            if stored.fused and stored.module.endswith("gate_up_proj") and n // 2 % block[0]:
                raise ValueError(
                    f"{stored.module}: blocks of {block[0]} rows do not divide "
                    f"the gate's {n // 2}, so the file does not tell where those of up begin"
                )
            down, across = ceil_div(n, block[0]), ceil_div(k, block[1])
            # ModelOpt keeps the dimensions that it reduced.
            blocks = (down, 1, across, 1) if len(shape) == 4 else (down, across)
            scale = Spec(blocks, (*FLOATS, *base.EXPONENTS))
        elif math.prod(shape) == n > 1:
            scale = Spec((n,) if len(shape) == 1 else (n, 1))
        return {"weight": Spec((n, k), [torch.float8_e4m3fn]), suffix: scale}

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        if scheme.weights == "mxfp4":
            codes, scale = (tensors[s].view(torch.uint8) for s in ("weight", scale_suffix(stored)))
            return QuantWeight(codes, scale, None, scheme, k)
        scale = base.without_exponents(tensors[scale_suffix(stored)])
        if self._divides:
            scale = 1 / scale.float()
        if block := self.block(stored):
            scale = base.spread_rows(scale.flatten(1), n, block[0])
        else:
            scale = base.spread_rows(scale, n)
        return QuantWeight(tensors["weight"], scale, None, scheme, k)
