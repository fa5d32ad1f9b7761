"""`capture`, and the module that it returns."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from qmoe.capture._replayer import CaptureStatus, Replayer


def capture(model: nn.Module) -> Captured:
    """`model`, with its one-token steps recorded and then replayed without Python.

    The contract is that of CUDA graphs, on a CPU too: a replay repeats the step's tensor
    operations, qmoe's and torch's, and does not run the Python between them again. If that would
    be wrong in a way that can be seen, the step is recorded anew or runs as a plain call, and
    `Captured.status` says why. A call that fails leaves the cache as it was.

    Args:
        model: called as ``model(input_ids, cache=cache)``, like one that `generate` runs. It is
            not copied or changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    return model if isinstance(model, Captured) else Captured(model)


class Captured(nn.Module):
    """What `capture` returns. It has the model's call and the model's attributes."""

    _orig_mod: nn.Module  # torch.compile's name for it, which other libraries see through too

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training, self._replayer = model.training, Replayer()
        self.add_module("_orig_mod", model)

    @property
    def status(self) -> CaptureStatus:
        """How the last call ran, and why."""
        return self._replayer.status

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own call."""
        model = self._modules["_orig_mod"]
        assert model is not None
        if torch.compiler.is_compiling():
            return model(*args, **kwargs)
        return self._replayer.call(model, (model,), args, kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._replayer.forget()  # its recordings hold memory where the model was
        return super()._apply(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if (model := vars(self).get("_modules", {}).get("_orig_mod")) is None or name[:2] == "__":
            raise AttributeError(name)
        return model if name == "_orig_mod" else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(nn.Module, name) or not vars(self).get("_modules"):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)
