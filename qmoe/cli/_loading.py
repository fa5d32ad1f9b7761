"""From the options to a model."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import qmoe
from qmoe._runtime.devices import on_gpu
from qmoe.checkpoint import find_peft, read_config, with_activations
from qmoe.cli._console import note, progress_bar
from qmoe.cli._routes import find, load_in_transformers, needs_transformers


def load(args: Namespace, folder: Path | None = None, hints: bool = True) -> Any:
    """The model that the options describe.

    Args:
        folder: where it lies, if that is known.
        hints: say if other activations would run it faster.
    """
    # First, since a download draws its own bars.
    folder = folder or find(args.model, args.revision, args.mmap)
    overrides, adapter = overrides_from_flags(args), find_adapter(args.lora)
    # Smoothing rescales the channels that an adapter beside the weights would read.
    calibration = calibration_from_flags(args, may_smooth=not adapter)
    if in_transformers := needs_transformers(folder):
        kind = read_config(folder)["model_type"]
        if args.cache_dtype:
            raise ValueError(f"--cache-dtype: is only for qmoe's own decoder, which lacks {kind}")
        note(f"note: qmoe's decoder lacks {kind}, so transformers' model runs it, on qmoe's layers")
    label = f"Quantizing to {args.scheme}" if args.scheme else "Loading"
    with progress_bar("Calibrating" if calibration else label, bool(calibration)) as progress:
        model: Any = (load_in_transformers if in_transformers else qmoe.load)(
            folder,
            args.scheme,
            overrides=overrides,
            calibration=calibration,
            activations=args.activations,
            dtype=_dtype(args),
            device=args.device,
            mmap=args.mmap,
            experts_device=args.experts_device,
            progress=progress,
        )
    if calibration:
        report = (model.hf_quantizer.report if in_transformers else model).calibration
        note(str(report).splitlines()[0])  # the rest came as a warning
    as_stored = not (args.scheme or overrides or args.activations)
    if hints and as_stored and next(model.parameters()).is_cpu:
        suggest_activations(getattr(layer, "scheme", None) for layer in model.modules())
    if adapter:
        qmoe.load_lora(model, adapter)
        model.requires_grad_(False).eval()
    return model


def overrides_from_flags(args: Namespace) -> dict[str, qmoe.Scheme | None]:
    overrides: dict[str, qmoe.Scheme | None] = {}
    for pattern, scheme in args.override or ():
        overrides.pop(pattern, None)  # a repeated pattern counts at its last place
        overrides[pattern] = scheme
    return overrides


def calibration_from_flags(args: Namespace, may_smooth: bool) -> qmoe.Calibration | None:
    if args.calibrate:
        tokens = args.calibration_tokens or qmoe.Calibration.tokens
        smooth = may_smooth and not args.no_smoothing
        return qmoe.Calibration(args.calibrate, tokens=tokens, field=args.field, smooth=smooth)
    if args.calibration_tokens or args.no_smoothing:
        raise ValueError("--calibration-tokens and --no-smoothing need --calibrate")
    if args.field is not None:
        note("warning: --field does nothing without --calibrate")
    return None


def find_adapter(source: str | None) -> Path | None:
    """Where it lies, which is found out before the model is read."""
    if source is None:
        return None
    if found := find_peft(source, None):
        return found.config.parent
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"--lora: {source}: no such file or folder")
    return path


def _dtype(args: Namespace) -> torch.dtype | None:
    """A GPU's fast kernels are for bf16, whatever a folder was saved in."""
    if args.dtype:
        return getattr(torch, args.dtype)
    return torch.bfloat16 if on_gpu(torch.device(args.device)) else None


def cache_dtype(args: Namespace) -> torch.dtype | None:
    return args.cache_dtype and getattr(torch, args.cache_dtype)


def suggest_activations(formats: Iterable[object], where: str = "") -> None:
    """Name the flag if it would change any of these. `where` is for a command that lacks it."""
    schemes = (scheme for scheme in formats if isinstance(scheme, qmoe.Scheme))
    if any(with_activations(scheme, "int8") != scheme for scheme in schemes):
        note(
            f"hint: --activations int8{where} runs these weights faster, for a little more rounding"
        )
