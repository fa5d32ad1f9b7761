"""Changing a model in a way that can be undone, without a second copy of it in memory."""

import contextlib
import itertools
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


class Journal:
    """Changes to a model. What it takes to undo them waits in a temporary folder.

    Attributes:
        on_failure: takes a function, and its arguments, that undoes one.
        undo: undoes all so far.
    """

    def __init__(self, folder: Path, undoing: contextlib.ExitStack) -> None:
        self.on_failure = undoing.callback
        self.undo = undoing.close
        self._files = (folder / f"{i}.safetensors" for i in itertools.count())

    def set_aside(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Write `tensor` to disk, and return what reads it back."""
        file, device = next(self._files), tensor.device
        try:
            save_file({"tensor": tensor.detach().cpu().contiguous()}, file)
        except SafetensorError as error:
            raise OSError(f"{file}: could not be written; set TMPDIR ({error})") from error
        return lambda: load_file(file)["tensor"].to(device, copy=True)

    def replace(self, layer: nn.Module, name: str, value: Tensor) -> None:
        """Give `layer` a new parameter, which leaves alone whatever shares the old one."""
        old = getattr(layer, name)
        alive, read, trains = weakref.ref(old), self.set_aside(old), old.requires_grad

        def undo() -> None:
            same = alive()  # if it is tied, or an optimizer has it
            setattr(layer, name, nn.Parameter(read(), trains) if same is None else same)

        self.on_failure(undo)
        setattr(layer, name, nn.Parameter(value, trains))


@contextlib.contextmanager
def all_or_nothing() -> Iterator[Journal]:
    """A journal whose changes are undone if the block fails."""
    with tempfile.TemporaryDirectory(prefix="qmoe-") as folder, contextlib.ExitStack() as undoing:
        yield Journal(Path(folder), undoing)
        undoing.pop_all()
