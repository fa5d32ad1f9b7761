"""`qmoe quantize`."""

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import qmoe
from qmoe._runtime.sizes import parse_size
from qmoe.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    check_destination,
    check_packed_for_target,
    is_quantized,
    listing_of,
    overrides_for_target,
    processor_files,
    read_config,
)
from qmoe.cli._console import note, progress_bar
from qmoe.cli._inspect import table_of
from qmoe.cli._loading import calibration_from_flags, find_adapter, load, overrides_from_flags
from qmoe.cli._routes import find, is_in_transformers, needs_transformers
from qmoe.layers import QuantModule

DEFAULT_SCHEME = copy.copy(qmoe.Scheme.parse("w8a8"))  # told from a given one by its identity


def quantize(args: Namespace) -> None:
    """Quantize a float checkpoint and save it. A packed one can take an adapter or a target."""
    path = check_destination(args.folder, args.model)  # before the long part
    if args.size is not None:
        _plan_for_size(args)
    folder = find(args.model, args.revision)
    packed = is_quantized(folder)
    if args.size and (packed or needs_transformers(folder)):
        raise ValueError("--size: needs a float checkpoint, of a family that qmoe's decoder has")
    (_plan_for_packed if packed else _plan_for_float)(args, folder)
    if not (needs_transformers(folder) or (packed and args.lora)):
        _convert(args, folder, path)
    elif args.lora:
        _save(_load_then_merge(args, folder, packed), folder, path, args.target)
    else:
        _save(load(args, folder, hints=False), folder, path, args.target)
    print(table_of(args.folder, path))


def _convert(args: Namespace, folder: Path, path: Path) -> None:
    adapter, calibration = find_adapter(args.lora), calibration_from_flags(args, may_smooth=True)
    label = f"Quantizing to {args.scheme}" if args.scheme else "Converting"
    with progress_bar("Calibrating" if calibration else label, in_logs=True) as progress:
        report = qmoe.convert(
            folder,
            path,
            args.scheme,
            size=args.size,
            overrides=overrides_from_flags(args),
            calibration=calibration,
            merge_lora=adapter,
            activations=args.activations,
            target=args.target,
            progress=progress,
        )
    if calibration:
        note(str(report.calibration).splitlines()[0])  # the rest came as a warning
    if report.size_plan:
        print(report.size_plan, end="\n\n")
    if adapter:
        print(f"Merged all of {args.lora} into the float weights, before they were rounded\n")


def _plan_for_size(args: Namespace) -> None:
    parse_size(args.size)  # before a download
    if args.scheme is not DEFAULT_SCHEME:
        raise ValueError("--size: chooses the schemes itself; use --override to fix some of them")
    if not args.calibrate:
        raise ValueError("--size: needs --calibrate, to measure what each matrix loses")
    args.scheme = None


def _plan_for_float(args: Namespace, folder: Path) -> None:
    """Refuse a scheme that the target does not take, and leave in float what it needs so."""
    if args.activations:
        raise ValueError("--activations: is for a packed checkpoint; here --scheme names them")
    given = overrides_from_flags(args)
    overrides = overrides_for_target(args.target, read_config(folder), args.scheme, given)
    args.override = dict(overrides or {}).items()


def _plan_for_packed(args: Namespace, folder: Path) -> None:
    """Keep its schemes. The experts' are checked against the target now, and the rest on saving."""
    if args.scheme is DEFAULT_SCHEME and (args.lora or args.target or args.activations):
        args.scheme = None
    check_packed_for_target(args.target, folder, args.activations)


def _load_then_merge(args: Namespace, folder: Path, packed: bool) -> Any:
    calibration = calibration_from_flags(args, may_smooth=False) if args.calibrate else None
    if packed and calibration:  # it is for the merge alone
        vars(args).update(calibrate=None, calibration_tokens=None, no_smoothing=False, field=None)
    model = load(args, folder, hints=False)
    if not calibration:
        note("hint: --calibrate, with text like the adapter's own, measures what is kept")
    with progress_bar("Merging", in_logs=True) as progress:
        print(qmoe.merge_lora(model, calibration=calibration, progress=progress), end="\n\n")
    return model


def _save(model: Any, source: Path, path: Path, target: str | None) -> None:
    with progress_bar("Saving") as progress:
        if not is_in_transformers(model):
            return qmoe.save(model, path, target=target, progress=progress)
        from qmoe.hf import save_model

        files = {n: d for n, d in model._side_files.items() if n not in (CONFIG, GENERATION_CONFIG)}
        # A text model that was taken out of a multimodal one has no use for its processor.
        if model.config.model_type == read_config(source)["model_type"]:
            files |= processor_files(listing_of(source))
        save_model(model, path, _narrowed(model), files, progress, target)


def _narrowed(model: Any) -> dict[str, Tensor]:
    """Its state_dict, with 16 bits again for the float matrices that were widened to run here."""
    state = model.state_dict()
    for name, tensor in state.items():
        packed = isinstance(model.get_submodule(name.rpartition(".")[0]), QuantModule)
        if tensor.dtype == torch.float32 and tensor.ndim > 1 and not packed:
            copies = (tensor.to(dtype) for dtype in (torch.bfloat16, torch.float16))
            state[name] = next((each for each in copies if each.float().equal(tensor)), tensor)
    return state
