"""Progress bars and notes. They go to standard error, which leaves standard output to results."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import qmoe
from qmoe.checkpoint._source import find_folder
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


def load(source: str | Path, scheme: qmoe.Scheme | None) -> Decoder:
    folder = find_folder(source)  # first, since a download draws its own bars
    with progress_bar(f"Quantizing to {scheme}" if scheme else "Loading") as progress:
        return qmoe.load(folder, scheme, progress=progress)
