"""A step on a GPU: one CUDA graph, or several with the host's work between them."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.transfers import Marker, pinned_like

Action = Callable[[], object]

_ONE_CAPTURE = threading.Lock()


class HostCall:
    """``result.copy_(function(*inputs))``, computed by the host on tensors of the card.

    Its pinned buffers serve every step. The host touches them only after a wait for the stream, and
    by then the stream has also read what the host left there in the step before.
    """

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], result: Tensor
    ) -> None:
        self._function, self._inputs, self._result = function, inputs, result
        self._arguments, self._answer = list(map(pinned_like, inputs)), pinned_like(result)

    def actions(self) -> list[Action]:
        """The copies end the graph before the call, and begin the one after it."""
        return [self._download, self, self._upload]

    def _download(self) -> None:
        for buffer, tensor in zip(self._arguments, self._inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)

    def __call__(self) -> None:
        Marker(self._result).wait()
        self._answer.copy_(self._function(*self._arguments))

    def _upload(self) -> None:
        self._result.copy_(self._answer, non_blocking=True)


class Graphs:
    """The actions as CUDA graphs, which need their tensors to stay alive.

    They run once without graphs, so that no kernel has to be compiled or loaded inside a capture.
    """

    def __init__(self, actions: Sequence[Action], device: torch.device) -> None:
        self._actions, self._like = actions, torch.empty(0, device=device)
        self._warm = False
        self._replays: list[Action] = []

    @property
    def returns_at_once(self) -> bool:
        """Whether a call only launches a graph: it captures nothing, and waits for nothing."""
        return len(self._replays) == 1

    def __call__(self) -> None:
        with torch.cuda.device_of(self._like):
            if self._warm and not self._replays:
                self._replays = self._capture()
            for action in self._replays or self._actions:
                action()
            self._warm = True

    def _capture(self) -> list[Action]:
        # The graphs always run in this order, so they can share their scratch memory, which torch
        # allows if they share a stream. Its own belongs to whichever card first needed it.
        capturing_into = functools.partial(_capturing_into, stream=torch.cuda.Stream())
        replays: list[Action] = []
        pool = None
        for kind, actions in itertools.groupby(self._actions, lambda a: type(a) is HostCall):
            if kind:
                replays += actions
                continue
            with capturing_into(graph := torch.cuda.CUDAGraph(), pool), torch.inference_mode():
                for action in actions:
                    action()
            replays.append(graph.replay)
            pool = pool or graph.pool()
        return replays


@contextlib.contextmanager
def _capturing_into(graph: Any, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    """A capture is spoiled if another starts, or if the collector frees an old graph meanwhile."""
    # In inference mode, torch 2.10 leaves state behind that no later capture outside it can use.
    with _ONE_CAPTURE, torch.inference_mode(False):
        collecting = gc.isenabled()
        before = torch.cuda.current_stream()
        gc.disable()
        try:
            with torch.cuda.graph(graph, pool, stream, "thread_local"):
                yield
        finally:
            torch.cuda.set_stream(before)  # torch stays on the other if the capture was spoiled
            if collecting:
                gc.enable()
