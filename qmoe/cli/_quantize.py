"""`qmoe quantize`."""

import copy
from argparse import Namespace
from pathlib import Path
from typing import Any

import qmoe
from qmoe.checkpoint import CONFIG, GENERATION_CONFIG, check_target, find_reader, read_config
from qmoe.cli._console import note, progress_bar
from qmoe.cli._inspect import table_of
from qmoe.cli._loading import calibration_from_flags, load
from qmoe.cli._routes import find, is_in_transformers, needs_transformers

DEFAULT_SCHEME = copy.copy(qmoe.Scheme.parse("w8a8"))  # told from a given one by its identity


def quantize(args: Namespace) -> None:
    """Quantize a float checkpoint, or merge an adapter into any, and save it."""
    path = check_target(args.folder)  # before the long part
    if Path(args.model).expanduser().resolve() == path:
        raise ValueError(f"{args.folder}: is the model itself, which would be lost; choose another")
    folder = find(args.model, args.revision)
    packed = bool(find_reader(folder, read_config(folder))[0])
    if packed and args.lora and args.scheme is DEFAULT_SCHEME:
        args.scheme = None
    if not args.lora:
        model = load(args, folder)
    elif packed or needs_transformers(folder):
        model = _load_then_merge(args, folder, packed)
    else:
        model = load(args, folder, merged=True)
        print(f"Merged all of {args.lora} into the float weights, before they were rounded\n")
    with progress_bar("Saving") as progress:
        if is_in_transformers(model):
            from qmoe.hf import save_model

            files = model._side_files.items()
            tokenizer = {n: data for n, data in files if n not in (CONFIG, GENERATION_CONFIG)}
            save_model(model, path, side_files=tokenizer, progress=progress)
        else:
            qmoe.save(model, path, progress=progress)
    print(table_of(args.folder, path))


def _load_then_merge(args: Namespace, folder: Path, packed: bool) -> Any:
    calibration = calibration_from_flags(args, may_smooth=False) if args.calibrate else None
    if packed and calibration:  # it is for the merge alone
        vars(args).update(calibrate=None, calibration_tokens=None, no_smoothing=False, field=None)
    model = load(args, folder)
    if not calibration:
        note("hint: --calibrate, with text like the adapter's own, keeps more and measures it")
    with progress_bar("Merging", in_logs=True) as progress:
        print(qmoe.merge_lora(model, calibration=calibration, progress=progress), end="\n\n")
    return model
