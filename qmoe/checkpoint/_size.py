"""Choosing a checkpoint's schemes so that its saved weights meet a size."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from qmoe._runtime.aliases import PathLike, Progress
from qmoe._runtime.checks import check_callback
from qmoe._runtime.memory import release_holes
from qmoe._runtime.sizes import parse_size
from qmoe.checkpoint._checkpoint import Checkpoint, find_model
from qmoe.checkpoint._load import open_decoder
from qmoe.checkpoint._merging import merging
from qmoe.checkpoint._spill import Scratch
from qmoe.checkpoint._writer import is_expert
from qmoe.formats import Scheme, tensor_specs
from qmoe.layers import Experts, LightningIndexer
from qmoe.models import Decoder, part_of
from qmoe.quantization import (
    REQUESTED,
    Calibration,
    Choice,
    Overrides,
    SizePlan,
    as_calibration,
    check_roundable,
    convertible,
    fittable,
    make_plan,
    matrices,
    measure,
    parse_overrides,
    scheme_of,
    text_windows,
)
from qmoe.text import Text

_TOKENS = 2048  # measured on
_OPEN = Scheme.parse("w8a8-static")  # marks what no override names; none may give this scheme
_HEADER = 128  # bytes for a tensor's suffix, dtype, shape and offsets
_PAGE, _SMALL_SHARD = 4096, 10**8  # a file's header may be padded to a page


def plan_size(
    name_or_folder: PathLike,
    size: int | str,
    calibration: Calibration | Text,
    *,
    schemes: Iterable[str | Scheme] = ("w2a8", "w3a8", "w4a8-table", "w8a8"),
    revision: str | None = None,
    overrides: Overrides | None = None,
    merge_lora: PathLike | None = None,
    progress: Progress | None = None,
) -> SizePlan:
    """Choose a scheme for each matrix of a float checkpoint, so that its saved weights fit `size`.

    It measures what rounding each matrix would add to the model's KL divergence on 2,048 tokens
    of the text, with a layer in memory at a time, and spends the bytes where they lower that most.

    Args:
        size: the most that the weight files may take: bytes, or "620MB", "4.5GB" or "4GiB".
        schemes: those to choose from.
        overrides: as for `load`. What they name is not chosen, but counts towards the size.
        calibration, revision, merge_lora: as for `load`.
        progress: called with the steps done so far, and their total.
    """
    check_callback("progress", progress)
    size, options = parse_size(size), as_calibration(calibration)
    offered = [Scheme.parse(s) for s in ([schemes] if isinstance(schemes, str) else schemes)]
    if not offered:
        raise ValueError("schemes: expected at least one to choose from")
    given = parse_overrides(overrides)
    check_roundable({str(s): s for s in (*offered, *given.values()) if s})
    source = find_model(name_or_folder, revision)
    with open_decoder(source) as opened, Checkpoint(source) as files:
        if files.reader and not files.reader.only_floats:
            raise ValueError(f"size: needs a float checkpoint, and {name_or_folder} is quantized")
        model = opened.model
        choices, fixed = _choices(model, files, offered, given)
    plan = SizePlan(size=size, _choices=choices, _fixed=fixed)  # refuses too small a size now

    windows = text_windows(model, replace(options, tokens=min(options.tokens, _TOKENS)))
    wanted = {
        _weight_name(model, name): [choice.scheme for choice in own if choice.scheme]
        for name, own in choices.items()
        if own[0].scheme
    }
    layers = fittable(model, {name.rpartition(".")[0]: _OPEN for name in wanted})
    fitted = {name for name in wanted if name.rpartition(".")[0] in layers}
    with _Parts(source, merge_lora) as parts, tempfile.TemporaryDirectory() as scratch:
        keep = Scratch(Path(scratch)).keep
        found = measure(parts.reading, windows, wanted, fitted, keep, progress)
    for name, own in choices.items():
        kls = found.get(_weight_name(model, name), {})
        choices[name] = [c._replace(kl=kls[c.scheme]) if c.scheme else c for c in own]
    return replace(plan, _choices=choices)


def _weight_name(model: Decoder, pattern: str) -> str:
    is_projection = isinstance(model.get_submodule(pattern.rpartition(".")[0]), Experts)
    return pattern if is_projection else f"{pattern}.weight"


def _choices(
    model: Decoder, files: Checkpoint, offered: list[Scheme], overrides: Overrides
) -> tuple[dict[str, list[Choice]], int]:
    """The ways to store each matrix, by the pattern that names it, and the bytes of all else."""
    schemes, reasons = make_plan(model, _OPEN, (), overrides)
    # An indexer only picks keys, so no gradient tells what its errors cost.
    unmeasured = {
        p for m in model.modules() if isinstance(m, LightningIndexer) for p in m.modules()
    }
    choices, rest = {}, dict(model.named_parameters())
    for name, layer in model.named_modules():
        if not convertible(layer) or not (name in schemes or reasons.get(name) == REQUESTED):
            continue
        for matrix in matrices(layer):
            pattern, key = name if matrix == "weight" else f"{name}.{matrix}", f"{name}.{matrix}"
            if (weight := rest.pop(key, None)) is None:
                continue  # a head that is tied
            scheme = scheme_of(schemes, name, matrix) if name in schemes else None
            own = [
                Choice(s, _file_bytes(files, layer, key, weight, s))
                for s in (offered if scheme == _OPEN else [scheme])
            ]
            choices[pattern] = [max(own, key=lambda c: c.nbytes)] if layer in unmeasured else own
    layers = {key: model.get_submodule(key.rpartition(".")[0]) for key in rest}
    return choices, _PAGE + sum(
        _file_bytes(files, layers[key], key, rest[key], None) for key in rest
    )


def _file_bytes(
    files: Checkpoint, layer: nn.Module, name: str, weight: Tensor, scheme: Scheme | None
) -> int:
    """The most that a parameter takes in any layout that `save` writes, with its headers."""
    names, count = files.disk_names(name), 1
    if isinstance(layer, Experts):  # whose matrices may be stored apart
        count = layer.num_experts * (2 if "gate_up_proj" in name else 1)
    header = len(names[0]) + _HEADER
    if scheme is None:
        found = [n for n in names if n in files]
        if not found and isinstance(layer, Experts):
            found = list(filter(is_expert, files.unused))
        # Vectors may be saved in the activations' dtype.
        width = max((files.dtype(n).itemsize for n in found), default=4) if weight.ndim > 1 else 4
        nbytes = weight.numel() * width + count * header
    else:
        specs = tensor_specs(scheme, 1, k := weight.shape[-1])
        row = {key: n * dtype.itemsize for key, ((_, n), dtype) in specs.items()}
        # compressed-tensors pads codes and offsets to words, and adds a tensor for the shape.
        nbytes = weight.numel() // k * (sum(row.values()) + -row["codes"] % 4)
        nbytes += count * (4 * row.get("offset", 0) + header * (len(row) + 1))
    return nbytes + nbytes * _PAGE // _SMALL_SHARD


class _Parts(contextlib.ExitStack):
    """A float checkpoint's parts, one at a time and in any order."""

    def __init__(self, source: Path, adapters: PathLike | None) -> None:
        super().__init__()
        self._source, self._adapters = source, adapters
        self._read: set[str] = set()

    @contextlib.contextmanager
    def reading(self, prefix: str) -> Iterator[Decoder]:
        if not self._read or prefix in self._read:  # an open decoder reads each part only once
            self.close()
            self._read.clear()
            opened = self.enter_context(open_decoder(self._source, dtype=torch.float32))
            self._model, self._fill = opened.model.eval(), opened.fill
            if self._adapters is not None:
                self._fill = merging(opened.fill, self._model, (), self._adapters)
        self._read.add(prefix)
        self._fill(prefix)
        own = [p for name, p in self._model.named_parameters() if part_of(name) == prefix]
        for parameter in own:
            parameter.requires_grad_(False)
        yield self._model
        for parameter in own:
            parameter.data = parameter.new_empty(0)
        release_holes()
