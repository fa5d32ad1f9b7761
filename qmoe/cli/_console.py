"""Progress bars and notes. They go to standard error, which leaves standard output to results."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

import qmoe
from qmoe.checkpoint._checkpoint import find_model
from qmoe.checkpoint._importer import with_activations
from qmoe.models import Decoder
from qmoe.models._generation import Progress


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """A bar that appears only on a terminal, and only if the work lasts."""
    try:
        from tqdm import tqdm
    except ImportError:
        yield None
        return
    layout = "{desc} {percentage:3.0f}% |{bar}| {elapsed}<{remaining}"
    with tqdm(desc=label, total=1, bar_format=layout, delay=0.5, leave=False, disable=None) as bar:

        def update(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)
            if done == total:
                bar.close()

        yield update


def load(args: Namespace, folder: Path | None = None) -> Decoder:
    folder = folder or find_model(args.model)  # first, since a download draws its own bars
    with progress_bar(f"Quantizing to {args.scheme}" if args.scheme else "Loading") as progress:
        model = qmoe.load(folder, args.scheme, activations=args.activations, progress=progress)
    if not (args.scheme or args.activations):
        suggest_activations(getattr(layer, "scheme", None) for layer in model.modules())
    return model


def suggest_activations(formats: Iterable[object]) -> None:
    schemes = (scheme for scheme in formats if isinstance(scheme, qmoe.Scheme))
    if any(with_activations(scheme, "int8") != scheme for scheme in schemes):
        note("hint: --activations int8 runs these weights faster, for a little more rounding")
