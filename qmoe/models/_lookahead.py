"""Running a decoder's next step on a GPU before anyone has asked for it.

Only the forward pass runs ahead, and only as a replay of qmoe's own code: nothing is sampled, no
user's Python runs, and the cache does not count the token. So dropping the step leaves no trace.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qmoe._runtime.modules import is_observed
from qmoe._runtime.transfers import Marker
from qmoe.cache import Cache, Step
from qmoe.models._decoder import Decoder


class _Queued(NamedTuple):
    """A step that has been launched, and what it presumed."""

    rows: list[int]
    stamp: object
    step: Step
    logits: Tensor
    end: Marker


class Lookahead:
    """At most one queued step. Its methods run in inference mode, with their rows selected."""

    def __init__(self, model: Decoder, device: torch.device, owns_cache: bool) -> None:
        self._model, self._device, self._owns_cache = model, device, owns_cache
        self._queued: _Queued | None = None
        self._fresh_stamp: object = None  # checking the model is most of a step's Python

    @classmethod
    def of(cls, model: nn.Module, gpu: torch.device | None, owns_cache: bool) -> Lookahead | None:
        """Another model may keep state, or have no position beyond a stop token's."""
        return cls(model, gpu, owns_cache) if gpu and type(model) is Decoder else None

    def _stamp(self) -> object:
        model = self._model
        if type(model) is not Decoder or is_observed(model) or model._compiled_call_impl:
            return None
        return model._replayers[0].stamp(model._parts(), self._device)

    def queue(self, rows: list[int], input_ids: Tensor, cache: Cache, disturbed: bool) -> None:
        """Launch the step if it is ready to be replayed.

        Args:
            disturbed: a user's code has run since `take`.
        """
        stamp, self._fresh_stamp = self._fresh_stamp, None
        # The caller is owed a token. If this step is wanted, it will run again and raise then.
        with contextlib.suppress(Exception):
            if (stamp := self._stamp() if disturbed or stamp is None else stamp) is None:
                return
            arguments = input_ids, cache, False, None
            if ran := self._model._replayers[0].replay_ahead(arguments, self._owns_cache):
                logits, step = ran
                self._queued = _Queued(rows, stamp, step, logits[:, -1], Marker(logits))

    def take(self, rows: list[int]) -> Tensor | None:
        """Count the queued step and return its logits, if running it now would give the same."""
        queued, self._queued, self._fresh_stamp = self._queued, None, None
        if queued is None:
            return None
        if (stamp := self._stamp()) != queued.stamp:
            queued.end.wait()  # the step that replaces it may run on another stream
            return None
        if queued.rows != rows or not queued.step.pending:
            return None
        queued.step.advance()
        self._fresh_stamp = stamp
        return queued.logits
