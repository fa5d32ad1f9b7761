"""The batches that a merge is fitted to and measured on, and the inputs that layers meet."""

import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from qmoe._runtime.sizes import ceil_div
from qmoe.distributed import ParallelExperts
from qmoe.layers import LinearWeightQuant, QuantEmbedding, pretrained_models
from qmoe.models import Decoder
from qmoe.quantization._calibration.data import (
    Calibration,
    as_calibration,
    call,
    module_batches,
    text_windows,
)
from qmoe.quantization._calibration.inputs import Record, recording
from qmoe.quantization._merge.adapters import Adapted
from qmoe.text import Text

_BATCHES_PER_HELD_OUT, _MOST_HELD_OUT = 8, 4
_MOST_RECORDED = 1 << 30  # bytes. If the layers' inputs need more, the data is run again.


def read_batches(
    root: nn.Module, calibration: Calibration | Text | None, held_out: Calibration | Text | None
) -> tuple[list[Any], list[Any]]:
    """Those to fit to, and those to measure on, which by default are taken from the first."""
    fitted, unseen = _read(root, "calibration", calibration), _read(root, "held_out", held_out)
    if unseen:
        return fitted, unseen
    if len(fitted) == 1:
        return _divided(fitted[0])
    every = max(_BATCHES_PER_HELD_OUT, ceil_div(len(fitted), _MOST_HELD_OUT))
    unseen = fitted[::-every]
    del fitted[::-every]
    return fitted, unseen


def _read(root: nn.Module, name: str, data: Calibration | Text | None) -> list[Any]:
    if data is None:
        return []
    if any(isinstance(layer, ParallelExperts) for layer in root.modules()):
        raise ValueError(f"{name}: runs in one process; shard the module afterwards")
    options = as_calibration(data)
    if isinstance(root, Decoder):
        return [ids.to(root.norm.weight.device) for ids in text_windows(root, options, name)]
    if root in pretrained_models(root) and _is_text(options.data):
        reader = importlib.import_module("qmoe.hf._calibration").text_reader(root)
        device = next(root.parameters()).device
        return [{"input_ids": ids.to(device)} for ids in text_windows(reader, options, name)]
    return module_batches(options, name)


def _is_text(data: Text) -> bool:
    first = data[0] if isinstance(data, list | tuple) and data else data
    return isinstance(first, str | os.PathLike)


def _divided(batch: Any) -> tuple[list[Any], list[Any]]:
    """A single batch without its last eighth, and that. Only token ids are known to allow it."""
    tensors = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    ids = tensors.get("input_ids")
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.numel() < 2:
        return [batch], []
    if any(getattr(value, "shape", None) != ids.shape for value in tensors.values()):
        return [batch], []
    dim = 0 if len(ids) > 1 else -1
    cut = [-max(1, ids.shape[dim] // _BATCHES_PER_HELD_OUT)]
    parts = [{key: t.tensor_split(cut, dim)[i] for key, t in tensors.items()} for i in range(2)]
    first, last = parts if isinstance(batch, Mapping) else [part["input_ids"] for part in parts]
    return [first], [last]


def count_tokens(batches: list[Any]) -> int:
    """The ids in each one's first tensor, or the rows if that holds floats."""

    def count(batch: Any) -> int:
        if isinstance(batch, Tensor):
            return batch.shape[:-1].numel() if batch.is_floating_point() else batch.numel()
        values = list(batch.values() if isinstance(batch, Mapping) else batch)
        return next((count(value) for value in values if isinstance(value, Tensor)), len(values))

    return sum(map(count, batches))


def with_records(
    root: nn.Module, layers: list[Adapted], batches: list[Any], step: Callable[[], None]
) -> Iterator[tuple[Adapted, Record | None]]:
    """Each layer with the inputs that it meets, once the earlier groups have been merged."""
    for group in groups_of(layers, batches):
        with recording((layer.name, layer.base) for layer in group if _fits(layer)) as records:
            for batch in batches:
                if records:
                    call(root, batch)
                step()
        for layer in group:
            yield layer, records.pop(layer.base, None) if batches else None


def groups_of(layers: list[Adapted], batches: list[Any]) -> list[list[Adapted]]:
    """Runs of layers whose inputs are recorded together."""
    groups: list[list[Adapted]] = [[]]
    tokens, size = count_tokens(batches), 0
    for layer in layers:
        needed = _record_bytes(layer.base, tokens) if batches and _fits(layer) else 0
        if needed and size and size + needed > _MOST_RECORDED:
            groups, size = [*groups, []], 0
        groups[-1].append(layer)
        size += needed
    return groups


def _fits(layer: Adapted) -> bool:
    """Whether its rounding can be fitted to its inputs."""
    return bool(layer.updates) and layer.is_packed and not isinstance(layer.base, QuantEmbedding)


def _record_bytes(base: Any, tokens: int) -> int:
    if isinstance(base, LinearWeightQuant):
        return 4 * base.in_features**2
    return 4 * tokens * getattr(base, base.projections[0]).in_features
