"""The pack-quantized layout of compressed-tensors: its tensors, and its config.

Codes are offset binary, low bits first, in int32 words along K. Zero points are packed the same
way along N.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.checkpoint._tensors import TensorFiles
from qmoe.formats._packing import pack_int4, unpack_int4, words_to_bytes
from qmoe.formats._scheme import BLOCK, Scheme
from qmoe.formats._weight import QuantWeight, layout
from qmoe.functional._checks import FLOATS
from qmoe.functional._weights import check_weight, flatten
from qmoe.models._family import Json

_METHOD, _FORMAT = "compressed-tensors", "pack-quantized"
PACKED = ".weight_packed"


def _to_words(codes: Tensor) -> Tensor:
    """int8 values or packed int4 -> int32 words."""
    data = codes.view(torch.uint8) ^ 0x80 if codes.dtype == torch.int8 else codes
    spare = -data.shape[-1] % 4
    return (pad(data, (0, spare)) if spare else data.contiguous()).view(torch.int32)


def _from_words(words: Tensor, scheme: Scheme, count: int) -> Tensor:
    """The inverse of `_to_words`. It reuses the memory of `words`."""
    data = words.contiguous().view(torch.uint8)[:, : layout(scheme, count)[1]]
    return data if scheme.bits == 4 else data.bitwise_xor_(0x80).view(torch.int8)


def _words_for(count: int, scheme: Scheme) -> int:
    return -(-count * scheme.bits // 32)


def encode(module: str, weight: QuantWeight) -> dict[str, Tensor]:
    """The tensors that stand for one ``[N, K]`` weight."""
    scheme = weight.scheme
    if scheme.weights not in ("int8", "int4"):
        raise ValueError(
            f"{module}: save writes int8 and int4, not {scheme}; save_weights holds any"
        )
    if scheme.offsets != (weight.offset is not None):
        raise ValueError(f"{module}: its offsets are not as {scheme} has them")
    check_weight(module, flatten(weight), weight.shape[:1], weight.in_features, weight.codes.device)
    codes = weight.codes.cpu()
    tensors = {
        module + PACKED: _to_words(
            words_to_bytes(codes, signed=True) if codes.dtype == torch.int32 else codes
        ),
        f"{module}.weight_scale": weight.scale,
        f"{module}.weight_shape": torch.tensor(weight.shape),
    }
    if weight.offset is not None:
        zero, half = -weight.offset.cpu().float().T, 2 ** (scheme.bits - 1)
        if not torch.equal(zero, zero.round().clamp(-half, half - 1)):
            raise ValueError(
                f"{module}: {_METHOD} holds only whole offsets from {1 - half} to {half}; "
                "save_weights holds any"
            )
        zero = zero.to(torch.int8).contiguous()
        words = _to_words(pack_int4(zero) if scheme.bits == 4 else zero)
        tensors[f"{module}.weight_zero_point"] = words.T
    return tensors


def decode(files: TensorFiles, module: str, scheme: Scheme, n: int, k: int) -> QuantWeight:
    """The ``[n, k]`` weight of `module`. Its tensors may be strided."""
    if (shape := files.read(f"{module}.weight_shape").tolist()) != [n, k]:
        raise ValueError(f"{module}.weight_shape: expected {[n, k]}, got {shape}")
    groups = layout(scheme, k)[2]
    words = files.read(module + PACKED, (n, _words_for(k, scheme)), [torch.int32])
    scale, offset = files.read(f"{module}.weight_scale", (n, groups), FLOATS), None
    if scheme.offsets:
        name = f"{module}.weight_zero_point"
        zero = _from_words(
            files.read(name, (_words_for(n, scheme), groups), [torch.int32]).T, scheme, n
        )
        offset = -(unpack_int4(zero, n) if scheme.bits == 4 else zero).T.to(scale.dtype)
    return QuantWeight(_from_words(words, scheme, k), scale, offset, scheme, k)


def write_config(schemes: dict[str, Scheme | None]) -> Json:
    """The ``quantization_config`` for modules with these schemes; None marks a float one."""
    # One regex serves all the modules that differ only in their numbers, if they agree.
    kinds: dict[str, list[str]] = defaultdict(list)
    for name in schemes:
        kinds[_regex(name, r"\d+")].append(name)
    targets: dict[Scheme | None, list[str]] = defaultdict(list)
    for regex, names in kinds.items():
        agree = len({schemes[name] for name in names}) == 1
        for name in names:
            # Within a layer the experts always agree.
            targets[schemes[name]].append(regex if agree else _regex(name, r"(?<=experts\\\.)\d+"))
    ignore = targets.pop(None, [])
    return {
        "quant_method": _METHOD,
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": {"targets": list(dict.fromkeys(regexes)), **_write_group(scheme)}
            for i, (scheme, regexes) in enumerate(targets.items())
            if scheme
        },
        "ignore": list(dict.fromkeys(ignore)),
    }


def _regex(name: str, numbers: str) -> str:
    return "re:" + re.sub(numbers, lambda _: r"\d+", re.escape(name)) + "$"


def _write_group(scheme: Scheme) -> Json:
    def arguments(bits: int, group_size: int, whole: str, **more: bool) -> Json:
        strategy = "group" if group_size else whole
        return {
            "type": "int",
            "num_bits": bits,
            "strategy": strategy,
            "group_size": group_size or None,
            **more,
        }

    activations = None
    if scheme.activations == "int8":
        activations = arguments(
            8, 0 if scheme.per_token else BLOCK, "token", symmetric=True, dynamic=True
        )
    weights = arguments(
        scheme.bits, scheme.group_size, "channel", symmetric=not scheme.offsets, dynamic=False
    )
    return {"format": _FORMAT, "weights": weights, "input_activations": activations}


class PackedSchemes:
    """Which scheme each packed module of a checkpoint has, going by its config and its tensors."""

    def __init__(self, config: Json, files: TensorFiles) -> None:
        self._files = files
        self._targets: list[tuple[str, Scheme]] = []
        if not (quantization := config.get("quantization_config")):
            return
        try:
            _expect(quantization, "quant_method", [_METHOD])
            for key in ("kv_cache_scheme", "transform_config", "sparsity_config"):
                _expect(quantization, key, [None, {}])
            for group in quantization["config_groups"].values():
                _expect(group, "format", [_FORMAT], quantization.get("format"))
                self._targets += [(target, _read_group(group)) for target in group["targets"]]
            # As in compressed-tensors, a name outranks a regex, and a regex outranks a class.
            self._targets.sort(
                key=lambda pair: (pair[0] in ("Linear", "Embedding"), pair[0][:3] == "re:")
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"config.json: quantization_config is malformed ({error!r})"
            ) from error

    def of(self, module: str, kind: str = "Linear") -> Scheme:
        for target, scheme in self._targets:
            if target in (module, kind) or (target[:3] == "re:" and re.match(target[3:], module)):
                return replace(scheme, scale_dtype=self._files.dtype(f"{module}.weight_scale"))
        raise ValueError(f"{module}: is packed, but no config group in config.json targets it")


def _expect(options: Json, key: str, supported: Iterable[object], default: object = None) -> object:
    value = default if options.get(key) is None else options[key]
    if value not in supported:
        raise ValueError(
            f"config.json: quantization with {key} = {value!r} is not supported; "
            f"expected {' or '.join(map(repr, supported))}"
        )
    return value


def _read_group(group: Json) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations")
    _expect(group, "output_activations", [None])
    _expect(weights, "type", ["int"], "int")
    _expect(weights, "actorder", [None, False, "weight", "static"])
    bits = _expect(weights, "num_bits", [4, 8], 8)
    grouped = _expect(weights, "strategy", ["channel", "group"]) == "group"
    per_token = False
    if inputs:
        for key, value in (("type", "int"), ("num_bits", 8), ("symmetric", True)):
            _expect(inputs, key, [value], value)
        _expect(inputs, "dynamic", [True], False)
        per_token = _expect(inputs, "strategy", ["token", "group"]) == "token"
        if not per_token:
            _expect(inputs, "group_size", [BLOCK])
    return Scheme(
        weights=f"int{bits}",
        group_size=weights["group_size"] if grouped else 0,
        offsets=not weights.get("symmetric", True),
        activations="int8" if inputs else "float",
        per_token=per_token,
    )
