"""From one checkpoint to another, with a layer in memory at a time.

How weights are written depends on all of them: one layer may need qmoe's own format, say. So each
finished layer waits on disk, and the model is then saved like any other. A weight's temporary file
is freed as soon as the weight is in a shard.
"""

import itertools
import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from qmoe._runtime.aliases import PathLike, Progress
from qmoe._runtime.checks import FLOATS, check_callback, check_dtype
from qmoe._runtime.sizes import format_bytes, parse_size
from qmoe.checkpoint._checkpoint import Checkpoint, find_model, read_config
from qmoe.checkpoint._load import (
    fill_by_layer,
    fill_calibrated,
    open_decoder,
    planner,
    warn_if_wrapped,
)
from qmoe.checkpoint._merging import merging
from qmoe.checkpoint._save import largest_shard, saving
from qmoe.checkpoint._size import plan_size
from qmoe.checkpoint._spill import Scratch
from qmoe.checkpoint._staging import scratch_in
from qmoe.checkpoint._targets import check_target
from qmoe.checkpoint._vllm import check_packed_for_target, is_vllm, overrides_for_target
from qmoe.formats import QuantWeight, Scheme, tensors_of
from qmoe.models import Decoder, part_of
from qmoe.quantization import (
    Calibration,
    Overrides,
    Plan,
    QuantizeReport,
    as_calibration,
    carry_out,
    matrices,
    planned_layers,
    scheme_of,
)
from qmoe.text import Text

_STEPS = 1000  # of progress


def convert(
    name_or_folder: PathLike,
    folder: PathLike,
    scheme: str | Scheme | None = None,
    *,
    size: int | str | None = None,
    revision: str | None = None,
    overrides: Overrides | None = None,
    calibration: Calibration | Text | None = None,
    merge_lora: PathLike | None = None,
    activations: str | None = None,
    dtype: torch.dtype | None = None,
    target: str | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Quantize a checkpoint into `folder`, holding only a layer in memory at a time.

    It writes the files that `load` and then `save` would, and is as safe as `save`. Before it reads
    a weight, it checks that the disk has room for the result.

    Args:
        scheme: None keeps the weights as they are stored, for another `target` or `activations`.
        size: in place of a scheme, the most that the weight files may take, as in "620MB". It needs
            `calibration`, on which `plan_size` chooses each matrix's scheme.
        revision, overrides, calibration, merge_lora, activations, dtype: as for `load`.
        target: as for `save`. What it needs in float is not quantized in the first place.
        progress: called with the work done so far, and its total.
    """
    check_callback("progress", progress)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOATS)
    options = None if calibration is None else as_calibration(calibration)
    path, source = check_destination(folder, name_or_folder), find_model(name_or_folder, revision)
    check_destination(folder, source)
    config = read_config(source)
    chosen = None
    if size is not None:
        first, options = _twice(_calibration_for_size(scheme, options, target))
        with scratch_in(path):  # a first look; more than 8 bits a weight are never used
            _check_space(path, min(parse_size(size), _stored_bytes(source) // 4))
        measuring, progress = _phases(progress, 0.1)
        chosen = plan_size(
            source, size, first, overrides=overrides, merge_lora=merge_lora, progress=measuring
        )
        overrides = chosen.overrides
    overrides = overrides_for_target(target, config, scheme, overrides)
    plan, reasons = planner(scheme, overrides, bool(options)), {}

    def plan_and_note(model: Decoder) -> Plan:
        reasons.update((made := plan(model)).reasons)
        return made

    reading, writing = _phases(progress, 0.98 if options else 0.7)
    by_layer = options is not None or merge_lora is not None
    how = activations, dtype, None if options else reading, by_layer
    with open_decoder(source, plan_and_note, *how) as opened, scratch_in(path) as place:
        model, read, scratch = opened.model, opened.fill, Scratch(place)
        warn_if_wrapped(config)
        check_packed_for_target(target, source, activations)
        if merge_lora is not None:
            read = merging(read, model, opened.schemes, merge_lora)
        stored = _stored_bytes(source)
        _check_space(path, _space_needed(model, opened.schemes, stored, bool(options)))

        def fill(prefix: str) -> None:
            scratch.spill(model.parameters())
            read(prefix)

        if options:
            fill_calibrated(opened._replace(fill=fill), options, reading, scratch.keep)
        else:
            fill_by_layer(opened._replace(fill=fill))
        scratch.spill(model.parameters())
        summary = carry_out(model, Plan({}, reasons))
        report = replace(
            summary,
            skipped=summary.skipped if opened.schemes else {},
            converted=opened.schemes,
            bytes_before=stored,
            calibration=model.calibration,
            size_plan=chosen,
        )
        write = saving(model, target)
        model.to("meta")  # now only `write` holds the weights
        write(folder, progress=writing, gather=scratch.gather)
    return report


def check_destination(folder: PathLike, source: PathLike) -> Path:
    """Refuse, ahead of time, a place that `save` would refuse, and the source itself."""
    path, source = Path(folder).expanduser(), Path(source).expanduser()
    # A source may be a config of its own beside links to another folder's weights.
    homes = [source, *(file.resolve().parent for file in source.glob("*.safetensors"))]
    if path.exists() and any(home.exists() and path.samefile(home) for home in homes):
        raise ValueError(f"{folder}: is the model itself, which would be lost; choose another")
    return check_target(folder)


def _calibration_for_size(
    scheme: str | Scheme | None, options: Calibration | None, target: str | None
) -> Calibration:
    """Refuse the options that do not go with a size."""
    if scheme is not None:
        raise ValueError("size: chooses the schemes itself, so give either it or a scheme")
    if options is None:
        raise ValueError("size: needs calibration text, to measure what each matrix loses")
    if is_vllm(target):
        raise ValueError("size: chooses among schemes that vLLM does not take")
    return options


def _twice(options: Calibration) -> tuple[Calibration, ...]:
    """Its data may be a generator, which can be read only once."""
    if not isinstance(options.data, Iterator):
        return options, options
    return tuple(replace(options, data=data) for data in itertools.tee(options.data))


def _phases(progress: Progress | None, share: float) -> tuple[Progress | None, Progress | None]:
    """Callbacks for two pieces of work, of which the first is this share of the whole."""
    if progress is None:
        return None, None
    first = round(share * _STEPS)
    return (
        lambda done, total: progress(first * done // total, _STEPS),
        lambda done, total: progress(first + (_STEPS - first) * done // total, _STEPS),
    )


def _stored_bytes(source: Path) -> int:
    with Checkpoint(source) as files:
        return sum(map(files.nbytes, files.unused - files.spare))


def _space_needed(
    model: Decoder, schemes: Mapping[str, Scheme], stored: int, calibrating: bool
) -> int:
    """For the result, and for the weights of one shard, which are on disk twice for a moment.

    During calibration the embedding and the head wait there too, in float.
    """
    per_weight = stored / sum(p.numel() for p in model.parameters())
    sizes = {p: p.numel() * per_weight for p in model.parameters()}
    ends = sum(sizes[p] for n, p in model.named_parameters() if calibrating and not part_of(n))
    for name in planned_layers(schemes):
        for matrix in matrices(model.get_submodule(name)):
            weight = model.get_parameter(f"{name}.{matrix}")
            packed = QuantWeight.zeros(weight.shape, scheme_of(schemes, name, matrix), "meta")
            sizes[weight] = sum(tensor.nbytes for tensor in tensors_of(packed).values())
    total, largest = math.ceil(sum(sizes.values())), math.ceil(max(sizes.values()))
    return total + min(total, largest_shard(largest)) + math.ceil(ends)


def _check_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            f"{folder}: converting needs about {format_bytes(needed)} on its disk, "
            f"which has {format_bytes(free)} free"
        )
