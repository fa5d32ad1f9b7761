"""Decoding on a CPU with as little Python as possible between two replays.

The weights push the interpreter out of the processor's caches at every step, and each op of torch
then costs some 30 microseconds. So tokens go straight into the recording, and its logits are read
where they lie. Whatever is not ready for that is left to the model's own call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qmoe._runtime.modules import is_observed
from qmoe._runtime.transfers import host_view
from qmoe.cache import Cache
from qmoe.capture import Captured, call_form
from qmoe.kernels import Tape, ops
from qmoe.models._decoder import Decoder
from qmoe.models._sampling import bad_logits

_Result = TypeVar("_Result")


class Shortcut:
    """The replays of one model on one cache.

    Args:
        options: the keywords that the model is called with, besides the cache.
    """

    def __init__(self, model: nn.Module, cache: Cache, options: dict[str, Any]) -> None:
        self._model, self._cache, self._options = model, cache, options
        self._forms: dict[int, Any] = {}  # of the call, by batch size

    def replay(self, tokens: list[int], read: Callable[[Tensor], _Result]) -> _Result | None:
        """In inference mode, with the rows selected: `Replayer.replay_tokens`."""
        model, batch = self._model, len(tokens)
        if type(model) is Decoder:
            replayer, parts = model._replayers[0], model._parts()
        elif type(model) is Captured:
            replayer, parts = model._replayer, (model._modules["_orig_mod"],)
        else:
            return None
        if is_observed(model) or model._compiled_call_impl:
            return None
        if batch not in self._forms:
            self._forms[batch] = self._form(torch.empty(batch, 1, dtype=torch.int64, device="cpu"))
        return replayer.replay_tokens(parts, self._forms[batch], self._cache, tokens, read)

    def _form(self, input_ids: Tensor) -> Any:
        """What the model's `forward` would hand to its replayer."""
        if type(self._model) is Decoder:
            return call_form((input_ids, self._cache, False, None), {})
        return call_form((input_ids,), {"cache": self._cache} | self._options)


class Greedy:
    """The likeliest token of each row, by a kernel that stays pointed at a recording's logits."""

    def __init__(self) -> None:
        self._logits: Tensor | None = None

    def __call__(self, logits: Tensor) -> list[int]:
        if logits is not self._logits:
            best = logits.new_empty(len(logits), dtype=torch.int64)
            with (tape := Tape()).record():
                ops.argmax(best, logits)
            self._logits, self._tape, self._best = logits, tape, host_view(best)
        self._tape.play()
        if -1 in (tokens := self._best[:]):
            raise bad_logits(logits.device)
        return tokens
