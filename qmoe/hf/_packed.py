"""Reading packed matrices in the shapes of a transformers model's parameters."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as ops
from transformers.pytorch_utils import Conv1D

from qmoe.checkpoint import (
    SPELLINGS,
    Checkpoint,
    Fusion,
    Matrix,
    alternating,
    for_kernels,
    open_stack,
    stacked,
)
from qmoe.formats import QuantWeight, Scheme, maps_input, tensors_of
from qmoe.functional import Weight
from qmoe.hf._sources import Source
from qmoe.layers import GroupedExperts

# Along any dimension but the last, these move whole rows, and so can move their scales with them.
_ALONG_A_DIMENSION = (ops.Chunk, ops.Split, ops.Concatenate, ops.Interleave, ops.MergeModulelist)
_BY_ROWS = (ops.PermuteForRope, ops.ErnieFuseAndSplitTextVisionExperts, ops.Inkling2UnpadVocab)


class Job(NamedTuple):
    """Some parameters that come from packed matrices, whose headers have been checked.

    Attributes:
        module: the name on disk of the first of those.
        scheme: None if they must be expanded for transformers to convert them. Their values may
            show that too, as a reordering of the inputs does.
        read: gives the values by name. Floats are arranged as the model has them, and a packed
            stack as qmoe does.
    """

    targets: list[str]
    module: str
    scheme: Scheme | None
    read: Callable[[], dict[str, Weight]]


def plan_job(model: Any, files: Checkpoint, target: str, sources: list[Source]) -> Job:
    """Claim the tensors of `sources`."""
    path, _, matrix = target.rpartition(".")
    layer, first = model.get_submodule(path), sources[0]
    steps = first.converter.operations if first.converter else []
    if first.stored.fused or first.experts:
        turns = len(steps) == 1 and isinstance(steps[0], ops.Transpose)
        if matrix in SPELLINGS and (turns or not steps):
            return _experts_job(layer, files, target, first, steps[0] if turns else None)
    elif not steps and matrix == "weight":
        return _matrix_job(layer, files, path, first)
    return _converted_job(model, files, target, sources)


def fusion_of(layer: Any) -> Fusion:
    """How a module holds its stacks of experts. One outside the interface shows it by shapes."""
    transposed = getattr(layer, "is_transposed", None)
    if transposed is None and isinstance(first := getattr(layer, "gate_up_proj", None), Tensor):
        transposed = first.shape[1:] != (2 * layer.down_proj.shape[2], layer.down_proj.shape[1])
    return Fusion(bool(transposed), not getattr(layer, "is_concatenated", True))


def as_the_layer_has_it(layer: Any, matrix: str, value: Tensor) -> Tensor:
    """A float weight or bias, from qmoe's arrangement."""
    if not matrix.startswith(tuple(SPELLINGS)):
        return value
    transposed, interleaved = fusion_of(layer)
    if interleaved and matrix.startswith("gate_up_proj"):
        value = alternating(value)
    return (value.mT if transposed and value.ndim == 3 else value).contiguous()


def _matrix_job(layer: Any, files: Checkpoint, path: str, source: Source) -> Job:
    if isinstance(layer, Conv1D):  # a square one would come out transposed
        raise ValueError(f"{source.stored.module}: is a quantized Conv1D, which qmoe does not read")
    has_bias = getattr(layer, "bias", None) is not None
    matrix = Matrix(files, source.stored, tuple(layer.weight.shape), has_bias)

    def read() -> dict[str, Weight]:
        weight, bias = next(matrix.read())
        assert isinstance(weight, QuantWeight)
        found: dict[str, Weight] = {f"{path}.weight": for_kernels(weight, files)}
        return found if bias is None else found | {f"{path}.bias": bias}

    return Job([f"{path}.weight"], source.stored.module, matrix.scheme, read)


def _experts_job(layer: Any, files: Checkpoint, target: str, source: Source, turn: Any) -> Job:
    (path, _, matrix), fusion, stored = target.rpartition("."), fusion_of(layer), source.stored
    count, hidden, inner = (layer.down_proj.mT if fusion.transposed else layer.down_proj).shape
    has_bias = getattr(layer, f"{matrix}_bias", None) is not None
    gated = hasattr(layer, "gate_up_proj")
    shapes = GroupedExperts(count, hidden, inner, bias=has_bias, gated=gated, device="meta")
    if turn and stored.has("weight"):
        fits = turn.check_dims and stored.shape("weight") == getattr(layer, matrix).shape
        fusion = fusion._replace(transposed=fusion.transposed == fits)
    names = {path: source.experts, target: f"{source.experts}.{matrix}"}
    stack = open_stack(
        files,
        lambda name: [str(names[name]) if source.experts else stored.module],
        *(path, shapes, matrix, range(count), fusion),
    )

    def read() -> dict[str, Weight]:
        weight, bias = stack.read(None)
        if isinstance(weight, Tensor):
            weight = as_the_layer_has_it(layer, matrix, weight)
        if bias is None:
            return {target: weight}
        return {target: weight, f"{target}_bias": as_the_layer_has_it(layer, matrix, bias)}

    return Job([target], stack.module, stack.scheme, read)


def _converted_job(model: Any, files: Checkpoint, target: str, sources: list[Source]) -> Job:
    """For matrices that transformers cuts, joins or permutes. It converts their biases itself."""
    converter, shape = sources[0].converter, model.get_parameter(target).shape
    matrices = [_whole_matrix(files, source, shape) for source in sources]
    patterns = converter.target_patterns if converter else [target]
    targets = [target.replace(patterns[0], pattern) for pattern in patterns]
    owner = model.get_submodule(target.rpartition(".")[0])
    scheme = matrices[0].scheme
    steps = converter.operations if converter else []
    by_rows = all(_moves_rows(step, len(shape)) for step in steps)
    alike = all(m.scheme == scheme for m in matrices) and fusion_of(owner) == Fusion()
    if not (by_rows and alike and scheme and not scheme.static):
        scheme = None

    def convert(tensors: list[Tensor]) -> dict[str, Tensor]:
        if not converter:
            return {target: tensors[0]}
        own = copy.deepcopy(converter)
        for source, tensor in zip(sources, tensors, strict=True):
            own.add_tensor(target, source.stored.module, source.pattern, tensor)
        found = own.convert(target, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in found.items()}

    def read() -> dict[str, Weight]:
        weights = [_read_whole(matrix, shape[0]) for matrix in matrices]
        packed = [w for w in weights if isinstance(w, QuantWeight)]
        if not scheme or len({w.scheme for w in packed}) != 1 or maps_input(packed[0]):
            return dict(convert([w if isinstance(w, Tensor) else w.dequantize() for w in weights]))
        if any(isinstance(step, ops.Inkling2UnpadVocab) for step in steps):  # it would cast codes
            return {target: packed[0].select(slice(shape[0]))}
        fields: dict[str, Any] = {
            field: convert([getattr(w, field) for w in packed]) for field in tensors_of(packed[0])
        }
        return {
            name: packed[0]._replace(**{f: found[name].contiguous() for f, found in fields.items()})
            for name in fields["codes"]
        }

    return Job(targets, sources[0].stored.module, scheme, read)


def _moves_rows(op: Any, rank: int) -> bool:
    along = isinstance(op, _ALONG_A_DIMENSION) and op.dim % rank != rank - 1
    return along or isinstance(op, _BY_ROWS)


def _whole_matrix(files: Checkpoint, source: Source, shape: torch.Size) -> Matrix:
    """Its own shape is not the parameter's, and packed codes do not show it."""
    stored, experts = source.stored, shape[0] if source.stored.fused else 1
    scheme = files.scheme(stored)
    if scheme and files.reader and (scheme.bits < 8 or not stored.has("weight")):
        n, k = files.reader.count(stored, scheme) // (experts * shape[-1]), shape[-1]
    else:
        n, k = stored.shape("weight")[-2:]
    matrix = Matrix(files, stored, (n, k), stored.has("bias"), experts, fusion=Fusion())
    files.unused |= {stored.name("bias")} if stored.has("bias") else set()
    return matrix


def _read_whole(matrix: Matrix, experts: int) -> Weight:
    pieces: Any = (weight for weight, _ in matrix.read())
    if not matrix.stored.fused:
        return next(pieces)
    return stacked(pieces, experts) if matrix.scheme else torch.stack(list(pieces))
