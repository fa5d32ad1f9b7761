"""Progress bars and notes. They go to standard error, which leaves standard output to results."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Iterator

from qmoe._runtime.aliases import Progress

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
