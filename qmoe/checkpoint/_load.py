"""Loading a checkpoint into the decoder, a tensor at a time."""

from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe.checkpoint import _compressed as compressed
from qmoe.checkpoint._source import (
    CONFIG,
    GENERATION_CONFIG,
    SIDE_FILES,
    PathLike,
    check_format_version,
    find_folder,
    parse_json,
    read_json,
)
from qmoe.checkpoint._tensors import TensorFiles, weight_files
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight, copy_into
from qmoe.functional._checks import FLOATS, check_dtype
from qmoe.functional._round import quantize_weight
from qmoe.layers import GroupedExperts
from qmoe.models import Decoder
from qmoe.models._families import family_of
from qmoe.models._family import Json
from qmoe.models._generation import Progress
from qmoe.quantization._convert import CONVERTIBLE, matrices, quantized_layer, scheme_for

FORMAT_VERSION = 1
EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def load(
    name_or_folder: PathLike,
    scheme: str | Scheme | None = None,
    *,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
) -> Decoder:
    """Load a checkpoint from a folder or from huggingface.co. Quantized weights stay packed.

    Every tensor in the files is used and every parameter is filled, or this raises and names one.

    Args:
        scheme: quantize a float checkpoint on the way in, as `quantize` would.
        dtype: of the activations: fp32 by default, or what the model had when `save` wrote it.
            Float matrices keep the dtype they are stored in.
        progress: called with the bytes read so far, and their total.
    """
    scheme = None if scheme is None else Scheme.parse(scheme)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOATS)
    folder = find_folder(name_or_folder)
    config = read_config(folder)
    with torch.device("meta"):
        model = Decoder(family_of(config.get("model_type")).read_config(config))
    with TensorFiles(weight_files(folder), progress) as files:
        _Loader(model, files, config, scheme).run(dtype or _saved_dtype(config))
    model._side_files = {n: (folder / n).read_bytes() for n in SIDE_FILES if (folder / n).is_file()}
    model.stop_tokens = _stop_tokens(model._side_files)
    return model.requires_grad_(False).eval()


def read_config(folder: Path) -> Json:
    config = read_json(folder / CONFIG)
    if "qmoe" in config:
        check_format_version(config["qmoe"], FORMAT_VERSION, folder)
    return config


def _saved_dtype(config: Json) -> torch.dtype:
    name = config.get("qmoe", {}).get("activation_dtype", "float32")
    for dtype in FLOATS:
        if str(dtype) == f"torch.{name}":
            return dtype
    raise ValueError(f"{CONFIG}: activation_dtype is {name!r}, not float32, bfloat16 or float16")


def _stop_tokens(side_files: dict[str, bytes]) -> tuple[int, ...]:
    for name in (GENERATION_CONFIG, CONFIG):
        if (ids := parse_json(side_files.get(name, b"{}"), name).get("eos_token_id")) is not None:
            return tuple(ids) if isinstance(ids, list) else (ids,)
    return ()


class _Loader:
    def __init__(self, model: Decoder, files: TensorFiles, config: Json, scheme: Scheme | None):
        self.model, self.files, self.scheme = model, files, scheme
        self.family = family_of(model.config.model_type)
        self.packed = compressed.PackedSchemes(config, files)

    def run(self, dtype: torch.dtype) -> None:
        for name, layer in list(self.model.named_modules()):
            if type(layer) in CONVERTIBLE and (weights := self.quantized_weights(name, layer)):
                self.model.set_submodule(name, quantized_layer(layer, *weights))
        for name, parameter in list(self.model.named_parameters()):
            if parameter.is_meta:
                tensor = self.read_float(name, parameter)
                if name.endswith("norm.weight"):
                    tensor = tensor.to(dtype)  # the norms' dtype is the model's
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, nn.Parameter(tensor))
        self.skip_redundant()
        self.files.check_all_used()

    def disk_name(self, name: str) -> str:
        spellings = self.family.disk_names(name)
        return next((s for s in spellings if s in self.files), spellings[0])

    def read_float(self, name: str, like: Tensor) -> Tensor:
        return self.files.read(self.disk_name(name), like.shape, FLOATS)

    def quantized_weights(self, name: str, layer: nn.Module) -> list[QuantWeight]:
        """The layer's weights if they are packed or are to be quantized, else none."""
        module = self.family.disk_names(name)[0]
        wanted = self.scheme and scheme_for(layer, self.scheme)
        is_experts = isinstance(layer, GroupedExperts)
        first = f"{module}.0.{EXPERT_PROJECTIONS[0]}" if is_experts else module
        if first + compressed.PACKED not in self.files:
            return (
                [self.quantize(name, layer, m, wanted) for m in matrices(layer)] if wanted else []
            )

        found = self.packed.of(first, "Embedding" if isinstance(layer, nn.Embedding) else "Linear")
        if wanted and wanted != found:
            raise ValueError(
                f"scheme: {self.scheme} was asked for, but {module} is already quantized as "
                f"{found}; load it without a scheme, or start from the float checkpoint"
            )
        weights = [
            QuantWeight.zeros(getattr(layer, m).shape, found, "cpu") for m in matrices(layer)
        ]
        parts = expert_parts(module, *weights) if is_experts else {module: weights[0]}
        for part, target in parts.items():
            if part != first and (other := self.packed.of(part)) != found:
                raise ValueError(f"{part}: expected {found} like the other experts, got {other}")
            copy_into(target, compressed.decode(self.files, part, found, *target.shape))
        return weights

    def quantize(self, name: str, layer: nn.Module, matrix: str, scheme: Scheme) -> QuantWeight:
        tensor = self.read_float(f"{name}.{matrix}", getattr(layer, matrix))
        try:
            return quantize_weight(tensor, scheme)
        except ValueError as error:
            raise ValueError(f"{self.disk_name(f'{name}.{matrix}')}: {error}") from error

    def skip_redundant(self) -> None:
        for name in [n for n in self.files.unused if n.endswith("rotary_emb.inv_freq")]:
            self.files.skip(name)
        table = self.disk_name("embed_tokens.weight")
        if "lm_head.weight" in self.files.unused and table in self.files:
            head = self.files.read("lm_head.weight", self.files.shape(table))
            if not torch.equal(head, self.files.read(table)):
                raise ValueError(
                    f"lm_head.weight: differs from {table}, but {CONFIG} sets tie_word_embeddings"
                )


def expert_parts(module: str, gate_up: QuantWeight, down: QuantWeight) -> dict[str, QuantWeight]:
    """Views of stacked experts, under the names that each projection has on disk."""
    parts: dict[str, QuantWeight] = {}
    inner = down.in_features
    for e in range(len(down.codes)):
        both = gate_up.select(e)
        views = both.select(slice(inner)), both.select(slice(inner, None)), down.select(e)
        parts |= {
            f"{module}.{e}.{p}": view for p, view in zip(EXPERT_PROJECTIONS, views, strict=True)
        }
    return parts
