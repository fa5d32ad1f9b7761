"""compressed-tensors, as llm-compressor and `qmoe.save` write it."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import torch

from qmoe._runtime.aliases import Json
from qmoe._runtime.checks import FLOATS, INDICES, prefixed
from qmoe._runtime.sizes import ceil_div
from qmoe.checkpoint._readers import base
from qmoe.checkpoint._readers.base import SCALAR, Reader, Spec, Stored, Tensors, option
from qmoe.formats import BLOCK, FP8_BLOCK, QuantWeight, Scheme, layout

_FORMATS = [
    f"{word}-quantized"
    for word in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
]
_FUSED_TRANSFORMS = ("weight_input", "weight_output")
_ATTENTION = re.compile(r"(attention|attn|[qkv]_proj)\W*$", re.IGNORECASE)
_FP8_INPUTS = {"num_bits": 8, "strategy": "group", "group_size": FP8_BLOCK, "dynamic": True}


class _Group(NamedTuple):
    scheme: Scheme
    rows: int  # that share a row of scales; 0 for a whole tensor


class CompressedTensors(Reader):
    """The reader of compressed-tensors, whose config gives a scheme to each group of targets.

    Args:
        fp8_activations: round those as the config says, rather than leave them in float.
    """

    unneeded = ("input_scale", "input_zero_point", "input_global_scale", "output_scale")
    codes_parts_apart = True

    def __init__(self, options: Json, fp8_activations: bool = False) -> None:
        _check_transforms(options.get("transform_config") or {})
        with prefixed("moe_sparsity_config: "):  # pruned experts show in the shapes
            option(options.get("moe_sparsity_config") or {}, "method", ["prune"], "prune")
        option(options.get("sparsity_config") or {}, "format", ["dense"], "dense")
        self._names: dict[str, _Group] = {}
        self._patterns: list[tuple[re.Pattern[str], _Group]] = []
        self._groups = []
        for described in (options.get("config_groups") or {}).values():
            _check_ignorable(described, "output_activations")
            if not described.get("weights"):  # it is there for attention or the KV cache
                _check_ignorable(described, "input_activations")
                continue
            option(described, "format", _FORMATS, options.get("format"))
            self._groups.append(group := _read_group(described, fp8_activations))
            for target in described["targets"]:
                if target.startswith("re:"):
                    self._patterns.append((re.compile(target[3:]), group))
                else:
                    self._names.setdefault(target, group)
        self._patterns.sort(key=lambda pair: pair[0].pattern)  # as compressed-tensors breaks ties

    def _group(self, stored: Stored) -> _Group:
        """As in compressed-tensors, a name outranks a regex, and a regex outranks a class."""
        names = [stored.module]
        if stored.fused:  # it was quantized expert by expert
            names.append(re.sub(r"(gate|up|down)(_up)?_proj$", r"0.\1_proj", stored.module))
        for name in names:
            aliases = stored.files.aliases(name)
            named = (self._names[alias] for alias in aliases if alias in self._names)
            matches = (g for alias in aliases for regex, g in self._patterns if regex.match(alias))
            if group := next(named, None) or next(matches, None):
                return group
        if stored.kind in self._names or len(self._groups) == 1:
            return self._names.get(stored.kind, self._groups[0])
        raise ValueError(
            f"{stored.module}: is quantized, but no config group in config.json targets it"
        )

    def scheme(self, stored: Stored) -> Scheme | None:
        if not (stored.has("weight_packed", "weight_scale") or stored.has_codes):
            return None
        scheme = self._group(stored).scheme
        if scheme.coding.fixed_scales:
            return scheme
        ordered = scheme.ordered or (stored.has("weight_g_idx") and scheme.coding.integer)
        dtype_of = stored.scale_dtype if scheme.coding.integer else stored.fp8_scale_dtype
        return replace(scheme, scale_dtype=dtype_of("weight_scale"), ordered=ordered)

    def specs(self, stored: Stored, scheme: Scheme, n: int, k: int) -> dict[str, Spec]:
        rows, (dtype, width, groups) = self._group(stored).rows, layout(scheme, k)
        dtypes = [scheme.scale_dtype, *(base.EXPONENTS if scheme.coding.square_groups else ())]
        scale = Spec((ceil_div(n, rows), groups), dtypes) if rows else SCALAR
        specs = {"weight_scale": scale}
        # llm-compressor leaves a fused stack of 8-bit codes in the dtype of the model.
        widened = FLOATS if stored.fused else ()
        if (coding := scheme.coding).storage.is_floating_point:
            return specs | {"weight": Spec((n, k), [dtype, *widened])}
        if not coding.integer:
            specs |= {"weight_global_scale": SCALAR} if coding.row_scale else {}
            return specs | {"weight_packed": Spec((n, width), [dtype])}

        if stored.has("weight"):
            specs["weight"] = Spec((n, k), [torch.int8, *widened])
        else:
            specs["weight_packed"] = Spec((n, base.words_for(k, scheme)), [torch.int32])
            specs["weight_shape"] = Spec((2,), INDICES, per_tensor=True)
        if scheme.offsets and rows and stored.dtype("weight_zero_point") == torch.int32:
            specs["weight_zero_point"] = Spec((base.words_for(n, scheme), groups), [torch.int32])
        elif scheme.offsets:
            specs["weight_zero_point"] = scale._replace(dtypes=[torch.int8])
        if scheme.ordered:
            specs["weight_g_idx"] = Spec((k,), INDICES)
        if scheme.static:
            specs["input_scale"] = SCALAR
            if stored.has("input_zero_point"):
                specs["input_zero_point"] = SCALAR._replace(dtypes=[torch.int8])
        return specs

    def decode(
        self, stored: Stored, tensors: Tensors, scheme: Scheme, n: int, k: int
    ) -> QuantWeight:
        codes, scale = tensors.get("weight", tensors.get("weight_packed")), tensors["weight_scale"]
        assert codes is not None
        coding = scheme.coding
        if codes.dtype in FLOATS:
            wide, codes = codes, codes.to(torch.int8 if coding.integer else coding.storage)
            if not codes.to(wide.dtype).equal(wide):
                raise ValueError(
                    f"weight: has a scale, but holds floats that are not {codes.dtype} codes"
                )
        if "weight_shape" in tensors:
            if (shape := tensors["weight_shape"].tolist()) != [n, k]:
                raise ValueError(f"weight_shape: expected {[n, k]}, got {shape}")
            codes = base.codes_from_words(codes, scheme, k)
        elif coding.integer:
            codes = coding.pack(codes)

        if not coding.fixed_scales:
            scale = base.without_exponents(scale)
        if scale.ndim == 1:
            scale = base.spread_rows(scale, n)
        elif len(scale) != n:
            scale = base.spread_rows(scale, n, self._group(stored).rows)
        weight = QuantWeight(codes, scale, None, scheme, k)
        if coding.row_scale:
            return weight._replace(
                row_scale=base.spread_rows(1 / tensors["weight_global_scale"].float(), n)
            )
        if (zero := tensors.get("weight_zero_point")) is not None:
            if zero.dtype == torch.int32:
                zero = base.values_from_words(zero.T, scheme, n).T
            weight = base.with_zero_points(
                weight, zero if zero.ndim == 2 else base.spread_rows(zero, n)
            )
        if scheme.static:
            weight = base.with_static_input(
                weight, tensors["input_scale"], tensors.get("input_zero_point")
            )
        if scheme.ordered:
            groups = tensors["weight_g_idx"]  # all -1 until calibration fills it
            weight = base.with_group_index(weight, None if (groups == -1).all() else groups)
        return weight

    def count(self, stored: Stored, scheme: Scheme) -> int:
        if stored.has("weight_shape"):
            return int(stored.files.read(stored.name("weight_shape")).view(-1, 2).prod(1).sum())
        return (
            math.prod(stored.shape("weight"))
            if stored.has("weight")
            else super().count(stored, scheme)
        )


def _check_transforms(config: Json) -> None:
    """Rotations that were multiplied into the weights leave nothing to do."""
    if config.keys() - {"config_groups"}:
        raise ValueError(f"transform_config: expected config_groups, got {sorted(config)}")
    with prefixed("transform_config: "):
        for group in config.get("config_groups", {}).values():
            option(group, "requires_grad", [False], False)
            for use in group["apply"]:
                option(use, "location", _FUSED_TRANSFORMS)


def _check_ignorable(group: Json, key: str) -> None:
    """Activations stay in float if they are floats already, or belong to attention."""
    if group.get(key) and not all(map(_ATTENTION.search, group["targets"])):
        with prefixed(f"{key} of {group['targets']}: "):
            option(group[key], "type", ["float"], "int")


def _read_group(group: Json, fp8_activations: bool) -> _Group:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    bits = option(weights, "num_bits", [4, 8], 8)
    if option(weights, "type", ["int", "float"], "int") == "float":
        option(weights, "symmetric", [True], True)
        if bits == 4:
            preset = "nvfp4" if option(weights, "group_size", [16, 32]) == 16 else "mxfp4"
            if (activations := _read_activations(inputs)).get("static"):
                raise ValueError(f"{preset} weights with static int8 activations are not supported")
            return _Group(replace(Scheme.parse(preset), **activations), 1)
        option(inputs, "type", ["float"], "int" if inputs else "float")
        rounds = fp8_activations and _FP8_INPUTS.items() <= inputs.items()
        scheme = Scheme(weights="fp8", activations="fp8" if rounds else "float")
    else:
        scheme = Scheme(weights=f"int{bits}", offsets=not weights.get("symmetric", True))
        ordered = weights.get("actorder") in (True, "group", "dynamic")  # others leave no trace
        scheme = replace(scheme, ordered=ordered, **_read_activations(inputs))

    strategies = ["tensor", "channel", "group", *(["block"] if scheme.coding.square_groups else [])]
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    strategy = option(weights, "strategy", strategies, implied)
    if strategy == "block":
        rows, columns = base.block_size(weights["block_structure"])
        return _Group(replace(scheme, group_size=columns), rows)
    size = base.group_size(weights) if strategy == "group" else 0
    return _Group(replace(scheme, group_size=size), 0 if strategy == "tensor" else 1)


def _read_activations(inputs: Json) -> Json:
    if not inputs or option(inputs, "type", ["int", "float"], "int") == "float":
        return {}
    option(inputs, "num_bits", [8], 8)
    if not inputs.get("dynamic"):
        option(inputs, "strategy", ["tensor"], "tensor")
        return {"activations": "int8", "static": True}
    option(inputs, "symmetric", [True], True)
    if not (per_token := option(inputs, "strategy", ["token", "group"]) == "token"):
        option(inputs, "group_size", [BLOCK])
    return {"activations": "int8", "per_token": per_token}
