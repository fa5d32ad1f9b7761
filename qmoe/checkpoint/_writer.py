"""Quantized weights on disk: as compressed-tensors if that is exact, or else in our own format."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._readers.native import MMAP
from qmoe.formats import (
    BLOCK,
    FP8_BLOCK,
    QuantWeight,
    Scheme,
    map_tensors,
    tensor_specs,
    tensors_of,
    words_to_bytes,
)

# The codings that compressed-tensors has, and its format for each.
_FORMATS = {
    "int8": "pack-quantized",
    "int4": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


class Writer:
    """Turns a model's quantized weights into tensors and a ``quantization_config``.

    Args:
        added_biases: the modules that have a bias which other libraries would leave out.
        unpacked_int8: store int8 that meets int8 activations as it is, as vLLM's kernels want it.
        mappable: write a folder for mapping, whose weights may be whole stacks.

    Attributes:
        obstacle: why compressed-tensors cannot hold these weights; None if it can or need not.
        native: whether they are written in qmoe's own format.
        version: the oldest format of folders that holds them.
    """

    def __init__(
        self,
        weights: Mapping[str, QuantWeight],
        added_biases: Sequence[str] = (),
        unpacked_int8: bool = False,
        mappable: bool = False,
    ) -> None:
        self.added_biases, self._unpacked_int8 = added_biases, unpacked_int8
        weights = {name: _checked(name, weight) for name, weight in weights.items()}
        self._schemes = {name: weight.scheme for name, weight in weights.items()}
        obstacles = (f"{n} {why}" for n, w in weights.items() if (why := _obstacle(w)))
        biases = (f"{name} has a bias that its family lacks" for name in added_biases)
        self.obstacle = None if mappable else next(biases, None) or next(obstacles, None)
        self.mappable, self.native = mappable, mappable or bool(self.obstacle)
        versions = map(_first_version, self._schemes.values())
        self.version = 3 if mappable else max(versions, default=1)
        grouped = [w for w in weights.values() if w.scheme.group_size]
        blocked = [w for w in grouped if w.scheme.coding.square_groups and not self.native]
        uneven = {w.scheme for w in blocked if not has_square_blocks(w)}
        self._in_blocks = {w.scheme for w in blocked} - uneven

    def tensors(self, module: str, weight: QuantWeight) -> dict[str, Tensor]:
        """What is stored for one of its weights, by the names that it has on disk."""
        weight = map_tensors(_checked(module, weight), Tensor.cpu)
        found = tensors_of(weight) if self.native else self._compressed(weight)
        return {f"{module}.{suffix}": tensor for suffix, tensor in found.items()}

    def _format(self, scheme: Scheme) -> str:
        unpacked = self._unpacked_int8 and scheme.weights == scheme.activations == "int8"
        return "int-quantized" if unpacked else _FORMATS[scheme.weights]

    def _compressed(self, weight: QuantWeight) -> dict[str, Tensor]:
        codes, scale, offset, scheme, *_ = weight
        if self._format(scheme) in ("float-quantized", "int-quantized"):
            step = scheme.group_size if scheme in self._in_blocks else 1
            return {"weight": codes, "weight_scale": scale[::step]}
        tensors = {"weight_packed": codes, "weight_scale": scale}
        if weight.row_scale is not None:
            tensors["weight_global_scale"] = 1 / weight.row_scale[0]
        if scheme.coding.integer:
            tensors |= {
                "weight_packed": _to_words(codes),
                "weight_shape": torch.tensor(weight.shape),
            }
        if offset is not None:
            zero = (-offset.float().T).to(torch.int8).contiguous()
            tensors["weight_zero_point"] = _to_words(scheme.coding.pack(zero)).T
        return tensors

    def config(self, floats: list[str]) -> Json:
        """The ``quantization_config``, given the linear modules that are not quantized."""
        schemes: dict[str, Scheme | None] = dict.fromkeys(floats)
        targets = _targets(schemes | self._schemes)
        ignore = targets.pop(None, [])
        if self.native:
            own: Json = {"quant_method": "qmoe", "schemes": {str(s): t for s, t in targets.items()}}
            return own | {"layout": MMAP} if self.mappable else own
        groups = [{"targets": t, **self._group(scheme)} for scheme, t in targets.items() if scheme]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": ignore,
        }

    def _group(self, scheme: Scheme) -> Json:
        def arguments(bits: int, size: int, whole: str, **more: bool) -> Json:
            strategy = "group" if size else whole
            return {
                "type": "int",
                "num_bits": bits,
                "strategy": strategy,
                "group_size": size or None,
                **more,
            }

        activations, size = None, scheme.group_size
        if scheme.activations == "int8":
            activations = arguments(
                8, 0 if scheme.per_token else BLOCK, "token", symmetric=True, dynamic=True
            )
        elif scheme.activations == "fp8":
            activations = arguments(8, FP8_BLOCK, "token", symmetric=True, dynamic=True)
            activations["type"] = "float"
        weights = arguments(
            scheme.bits, size, "channel", symmetric=not scheme.offsets, dynamic=False
        )
        if not scheme.coding.integer:
            weights["type"] = "float"
        if scheme in self._in_blocks:
            weights |= {"strategy": "block", "group_size": None, "block_structure": [size, size]}
        if scheme.coding.fixed_scales:
            weights["scale_dtype"] = str(scheme.scale_dtype)
        if scheme.coding.row_scale:
            weights["strategy"] = "tensor_group"
        layout = self._format(scheme)
        return {"format": layout, "weights": weights, "input_activations": activations}


def is_expert(module: str) -> bool:
    """Whether this name on disk is that of one routed expert's matrix."""
    return bool(re.search(r"\.experts\.\d+\.", module))


def is_embedding(module: str) -> bool:
    """Whether this name on disk is that of a table of tokens' vectors."""
    return bool(re.search(r"(^|\.)(embed|embed_tokens\w*|\w*embeddings?|wte|shared)$", module))


def _checked(module: str, weight: QuantWeight) -> QuantWeight:
    """A user may have replaced its tensors. Ascend's int4 words come back as bytes."""
    (*stack, n, k), scheme = weight.shape, weight.scheme
    if weight.codes.dtype == torch.int32 and scheme.coding.word_element:
        weight = weight._replace(codes=words_to_bytes(weight.codes, scheme.coding.integer))
    if scheme.offsets != (weight.offset is not None):
        raise ValueError(f"{module}: its offsets are not as {scheme} has them")
    input_map = weight.order if scheme.ordered else weight.input_scale
    parts = input_map.shape[-2] if stack and input_map is not None else 1
    for name, (size, dtype) in tensor_specs(scheme, n, k, parts).items():
        tensor, shape = getattr(weight, name), (*stack, *size)
        found = None if tensor is None else (tensor.shape, tensor.dtype)
        if found != (shape, dtype) and not (name == "offset" and tensor.shape == shape):
            raise ValueError(
                f"{module}: its {name} is not {dtype} {list(shape)}, as {scheme} has it; "
                "save a changed model with qmoe.save_weights"
            )
    return weight


def _first_version(scheme: Scheme) -> int:
    if scheme.coding.levels:
        return 3
    return 1 if scheme.activations == "float" or scheme.coding.integer else 2


def _obstacle(weight: QuantWeight) -> str | None:
    scheme = weight.scheme
    if scheme.weights not in _FORMATS or scheme.ordered or scheme.static:
        return f"is {scheme}"
    if weight.offset is not None:
        zero, half = -weight.offset.float(), 2 ** (scheme.bits - 1)
        if not zero.equal(zero.round().clamp(-half, half - 1)):
            return "has offsets that are not whole codes"
    factors = weight.row_scale
    if (
        factors is not None
        and not ((factors == 1 / (1 / factors[0])) & (1 / factors).isfinite()).all()
    ):
        return "has row scales that are no single number's reciprocal"
    return None


def has_square_blocks(weight: QuantWeight) -> bool:
    size = weight.scheme.group_size
    return weight.scale.equal(weight.scale[torch.arange(len(weight.scale)) // size * size])


def _to_words(codes: Tensor) -> Tensor:
    """int8 values or packed int4 -> int32 words: offset binary, low bits first."""
    data = codes.view(torch.uint8) ^ 0x80 if codes.dtype == torch.int8 else codes
    spare = -data.shape[-1] % 4
    return (pad(data, (0, spare)) if spare else data.contiguous()).view(torch.int32)


def _targets(schemes: dict[str, Scheme | None]) -> dict[Scheme | None, list[str]]:
    """One regex serves all the modules that differ only in their numbers, if they agree."""

    def regex(name: str, numbers: str) -> str:
        # transformers takes any group whose targets say "experts" for that of the routed ones.
        escaped = re.escape(name).replace("shared_experts", "shared_expert[s]")
        return "re:" + re.sub(numbers, lambda _: r"\d+", escaped) + "$"

    kinds: dict[str, list[str]] = defaultdict(list)
    for name in schemes:
        kinds[regex(name, r"(?<=\.)\d+")].append(name)
    targets: dict[Scheme | None, dict[str, None]] = defaultdict(dict)
    for pattern, names in kinds.items():
        agree = len({schemes[name] for name in names}) == 1
        for name in names:
            # Within a layer the experts always agree.
            targets[schemes[name]][pattern if agree else regex(name, r"(?<=experts\\\.)\d+")] = None
    return {scheme: list(patterns) for scheme, patterns in targets.items()}
