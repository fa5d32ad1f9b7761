"""`qmoe eval`."""

import dataclasses
import json
import math
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import qmoe
from qmoe.checkpoint import open_decoder, read_side_files
from qmoe.cli._console import note, progress_bar
from qmoe.cli._loading import cache_dtype, load
from qmoe.cli._routes import find, load_in_transformers, needs_transformers, outline
from qmoe.evaluation import check_options, new_figure, open_text
from qmoe.text import check_same_tokens, is_json_lines


def evaluate(args: Namespace) -> None:
    """Measure perplexity, and the loss against a reference."""
    # A GPU's default dtype is no such change: the reference would cost a whole pass on the CPU.
    changed = args.scheme or args.override or args.activations or args.dtype or args.lora
    changed = changed or args.cache_dtype
    name, per_layer = args.reference or (args.model if changed else None), args.layers or args.plot
    flag = "--plot" if args.plot else "--layers"
    if per_layer and args.cache_dtype:
        raise ValueError(f"{flag}: runs the layers without a cache, so takes no --cache-dtype")
    if per_layer and not name:
        raise ValueError(f"{flag}: needs --reference or --scheme")
    # Loading may calibrate for minutes, so whatever can be refused is refused first.
    check_options(args.window, args.max_windows)
    if args.plot:
        new_figure(args.plot)
    folder = find(args.model, args.revision, args.mmap)
    reference = find(args.reference) if args.reference else folder if changed else None
    if per_layer and any(map(needs_transformers, (folder, reference or folder))):
        raise ValueError(f"{flag}: is only for the families of qmoe's own decoder")
    unloaded = _unloaded(folder)
    if reference and reference != folder:
        check_same_tokens(unloaded, _unloaded(reference))
    field, args.field = _fields(args)
    if args.text.is_file():  # a pipe can be read only once
        open_text(unloaded, args.text, args.window, args.max_windows, field).close()

    model = load(args, folder)
    if reference and needs_transformers(reference):  # only a decoder is read a layer at a time
        with progress_bar("Loading the reference") as progress:
            reference = load_in_transformers(reference, progress=progress)
    with progress_bar("Scoring", in_logs=True) as progress:
        result = qmoe.evaluate(
            model,
            args.text,
            reference,
            window=args.window,
            max_windows=args.max_windows,
            field=field,
            per_layer=bool(per_layer),
            cache_dtype=cache_dtype(args),
            progress=progress,
        )
    print(_as_json(result) if args.json else result)
    if result.mean_kl == 0:
        note(f"warning: the model equals its reference, {name}; give a float one with --reference")
    if args.plot:
        result.plot(args.plot)


def _unloaded(folder: Path) -> Any:
    """As much of the model as reading a text takes. A decoder's headers are checked too."""
    if needs_transformers(folder):
        return SimpleNamespace(config=outline(folder), _side_files=read_side_files(folder))
    with open_decoder(folder) as opened:
        return opened.model


def _fields(args: Namespace) -> tuple[str | None, str | None]:
    """`--field` for the text and for the calibration. One of the two may be plain text."""
    if args.field is None or not args.calibrate:
        return args.field, None
    text, other = (
        path.is_file() and not is_json_lines(path) for path in (args.text, args.calibrate)
    )
    return None if text and not other else args.field, None if other else args.field


def _as_json(result: qmoe.Evaluation) -> str:
    """The figures as JSON, with null for infinity, which JSON lacks."""
    fields = dataclasses.asdict(result) | {"layers": [layer._asdict() for layer in result.layers]}
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    )
