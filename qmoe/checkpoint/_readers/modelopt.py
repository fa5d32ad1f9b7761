"""NVIDIA ModelOpt: FP8, MXFP8, NVFP4 and MXFP4, alone or mixed."""

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import prefixed
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._readers.base import SCALAR, Spec, Stored, Tensors, option, spread_rows
from qmoe.checkpoint._readers.fp8 import Fp8, scale_suffix
from qmoe.formats import QuantWeight, Scheme, layout

_BLOCK_ALGORITHMS = ("FP8_PB_WO", "FP8_PB_REAL", "FP8_BLOCK_SCALES")
_ALGORITHMS = (
    *("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", *_BLOCK_ALGORITHMS, "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    "MIXED_PRECISION",
    None,  # only the KV cache is quantized
)


def _read_recipe(recipe: Json) -> tuple[str | None, int | None]:
    """The algorithm, which some releases spell in lower case, and its group size."""
    option(recipe, "weight_scale_encoding", [None])
    algorithm, size = recipe.get("quant_algo"), recipe.get("group_size")
    if size and (type(size) is not int or size < 0):
        raise ValueError(f"quantization has group_size = {size!r}; expected a positive int")
    return option({"quant_algo": algorithm and algorithm.upper()}, "quant_algo", _ALGORITHMS), size


class ModelOpt(Fp8):
    """The reader of ModelOpt checkpoints. The dtypes tell the coding, and the config the groups."""

    def __init__(self, options: Json) -> None:
        super().__init__({})
        options = options.get("quantization", {}) | options  # the side file nests them
        self._usual = _read_recipe(options)
        self._layers = {k: dict(v) for k, v in (options.get("quantized_layers") or {}).items()}

    def _recipe(self, stored: Stored) -> tuple[str | None, int | None]:
        """A mixed checkpoint may list a layer's experts as one module."""
        names = stored.files.aliases(stored.module)
        while any(names) and not any(name in self._layers for name in names):
            names = [name.rpartition(".")[0] for name in names]
        name = next((name for name in names if name in self._layers), None)
        with prefixed(f"{stored.module}: "):
            return _read_recipe(self._layers[name]) if name else self._usual

    def block(self, stored: Stored) -> tuple[int, int] | None:
        algorithm, size = self._recipe(stored)
        if algorithm not in _BLOCK_ALGORITHMS and len(stored.shape(scale_suffix(stored))) < 4:
            return super().block(stored)
        if stored.fused:
            raise ValueError(f"{stored.module}: ModelOpt's fused stacks in blocks are not read")
        return size or 128, size or 128

    def scheme(self, stored: Stored) -> Scheme | None:
        if not (stored.has("weight_scale", "weight_scale_2") or stored.has_codes):
            return None
        self._recipe(stored)
        if stored.dtype("weight") == torch.float8_e4m3fn:
            return super().scheme(stored)
        return Scheme.parse("mxfp4" if stored.dtype("weight_scale") == torch.uint8 else "nvfp4")

    def _repeats(self, stored: Stored, scheme: Scheme) -> int:
        """How many of the scheme's groups a stored scale covers: two with FP8 activations."""
        size = self._recipe(stored)[1] or scheme.group_size
        if size % scheme.group_size:
            raise ValueError(
                f"{stored.module}: has group_size = {size}; "
                f"expected a multiple of {scheme.group_size} for {scheme}"
            )
        return size // scheme.group_size

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        if not scheme.coding.fixed_scales:
            return super().specs(stored, scheme, n, k)
        dtype, width, groups = layout(scheme, k)
        scale = Spec((n, ceil_div(groups, self._repeats(stored, scheme))), [scheme.scale_dtype])
        specs = {"weight": Spec((n, width), [dtype]), "weight_scale": scale}
        return specs | ({"weight_scale_2": SCALAR} if scheme.coding.row_scale else {})

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        if not scheme.coding.fixed_scales:
            return super().decode(stored, tensors, scheme, n, k)
        scale, row_scale = tensors["weight_scale"], None
        if (repeats := self._repeats(stored, scheme)) > 1:
            scale = scale[:, torch.arange(layout(scheme, k)[2]) // repeats]
        if scheme.coding.row_scale:
            row_scale = spread_rows(tensors["weight_scale_2"].float(), n)
        return QuantWeight(tensors["weight"], scale, None, scheme, k, row_scale)
