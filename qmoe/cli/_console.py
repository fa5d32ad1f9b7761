"""Progress bars and notes. They go to standard error, which leaves standard output to results."""

import contextlib
import importlib.util
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

import qmoe
from qmoe._runtime.aliases import Progress
from qmoe._runtime.devices import on_gpu
from qmoe.checkpoint import find_model, with_activations
from qmoe.models import Decoder

_SECONDS_BETWEEN_LINES = 15


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str, in_logs: bool = False) -> Iterator[Progress | None]:
    """A bar that appears only on a terminal, and only if the work lasts.

    Args:
        in_logs: where there can be no bar, print a line now and then.
    """
    if not (sys.stderr.isatty() and importlib.util.find_spec("tqdm")):
        yield _progress_lines(label) if in_logs else None
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}% |{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1, bar_format=layout, delay=0.5, leave=False) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if done == total:
                bar.close()

        yield update


def _progress_lines(label: str) -> Progress:
    start = last = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= _SECONDS_BETWEEN_LINES:
            last = now
            note(f"{label}: {done / total:.0%} after {now - start:.0f} s")

    return update


def load(args: Namespace, folder: Path | None = None) -> Decoder:
    """The model that the options describe. `folder` is where it lies, if that is known."""
    # First, since a download draws its own bars.
    folder = folder or find_model(args.model, args.revision)
    overrides: dict[str, qmoe.Scheme | None] = {}
    for pattern, scheme in args.override or ():
        overrides.pop(pattern, None)  # a repeated pattern counts at its last place
        overrides[pattern] = scheme
    calibration = _calibration(args)
    label = f"Quantizing to {args.scheme}" if args.scheme else "Loading"
    with progress_bar("Calibrating" if calibration else label, bool(calibration)) as progress:
        model = qmoe.load(
            folder,
            args.scheme,
            overrides=overrides,
            calibration=calibration,
            activations=args.activations,
            dtype=_dtype(args),
            device=args.device,
            progress=progress,
        )
    if calibration:
        note(str(model.calibration).splitlines()[0])  # the rest came as a warning
    if not (args.scheme or overrides or args.activations) and model.norm.weight.is_cpu:
        suggest_activations(getattr(layer, "scheme", None) for layer in model.modules())
    return model


def _dtype(args: Namespace) -> torch.dtype | None:
    """A GPU's fast kernels are for bf16, whatever a folder was saved in."""
    if args.dtype:
        return getattr(torch, args.dtype)
    return torch.bfloat16 if on_gpu(torch.device(args.device)) else None


def _calibration(args: Namespace) -> qmoe.Calibration | None:
    if args.calibrate:
        tokens = args.calibration_tokens or qmoe.Calibration.tokens
        return qmoe.Calibration(
            args.calibrate, tokens=tokens, field=args.field, smooth=not args.no_smoothing
        )
    if args.calibration_tokens or args.no_smoothing:
        raise ValueError("--calibration-tokens and --no-smoothing need --calibrate")
    if args.field is not None:
        note("warning: --field does nothing without --calibrate")
    return None


def suggest_activations(formats: Iterable[object]) -> None:
    schemes = (scheme for scheme in formats if isinstance(scheme, qmoe.Scheme))
    if any(with_activations(scheme, "int8") != scheme for scheme in schemes):
        note("hint: --activations int8 runs these weights faster, for a little more rounding")
