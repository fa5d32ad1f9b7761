"""One recorded step: its inputs, its program and its outputs."""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from qmoe._runtime.checks import FLOATS
from qmoe._runtime.transfers import host_view
from qmoe.capture._program import Program
from qmoe.capture._reach import CONSTANTS
from qmoe.capture._stepping import Stepping
from qmoe.capture._trace import HostReads, Tracer

# Entering a dispatch mode sets flags of the whole process, which two threads would leave wrong.
_ONE_TRACE = threading.RLock()


class Recording:
    """A step that was run once in Python. It serves one call at a time, on any cache of its form.

    Attributes:
        refusal: why it must not be replayed, if so.
        externals: the tensors that it reads in place, such as parameters.
        logits: its result as ``[B, V]``, if that is one position's floats. A replay overwrites it.
    """

    def __init__(self) -> None:
        self.refusal: str | None = None
        self.externals: list[Tensor] = []
        self.logits: Tensor | None = None

    def record(
        self, run: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Tensor], step: Stepping
    ) -> Any:
        """``run(inputs)``, after ``step.prepare``."""
        device = inputs[0].device
        self._inputs = [t.clone(memory_format=torch.contiguous_format) for t in inputs]
        tracer = Tracer(device, self._inputs, step.tensors())

        def traced() -> Any:
            with _ONE_TRACE, HostReads(tracer), tracer:
                return run([t.detach() for t in self._inputs])

        dice = random.getstate()
        torch.clear_autocast_cache()  # or a weight's earlier cast would pass for the weight
        try:
            result, host_use = step.trace(traced)
        finally:
            torch.clear_autocast_cache()  # its casts are now the recording's to overwrite
            self.refusal = tracer.refusal
        if random.getstate() != dice:
            tracer.refuse("it draws from Python's random numbers")
        self._outputs, self._structure = tree_flatten(result)
        self.refusal = host_use or tracer.refusal or self._why_not_outputs()
        if self.refusal:
            for given, own in zip(inputs, self._inputs, strict=True):
                if not torch.equal(given, own):  # it changed its input in place
                    given.copy_(own)
            return result
        self._program, self.externals = Program(tracer.calls, device), [*tracer.externals.values()]
        if isinstance(result, Tensor) and result.dtype in FLOATS and result.is_contiguous():
            one_position = result.ndim == 3 and result.shape[:2] == inputs[0].shape
            self.logits = result[:, 0] if one_position else None
        return self._result()

    def _why_not_outputs(self) -> str | None:
        for output in self._outputs:
            if not isinstance(output, (Tensor, *CONSTANTS)):
                return f"it returns a {type(output).__name__}"
            if getattr(output, "requires_grad", False):
                return "its result has a gradient"
        return None

    def replay(self, inputs: Sequence[Tensor], step: Stepping) -> Any:
        """The step again, after ``step.prepare``. The caller counts its token."""
        with torch.inference_mode():
            for own, given in zip(self._inputs, inputs, strict=True):
                own.copy_(given)
            self._run(step)
        return self._result()

    def replay_tokens(self, tokens: Sequence[int], step: Stepping) -> None:
        """In inference mode: `replay` on a CPU, from token ids to `logits`."""
        self._tokens[:] = tokens
        self._run(step)

    @functools.cached_property
    def _tokens(self) -> Any:
        return host_view(self._inputs[0])

    def _run(self, step: Stepping) -> None:
        # The recorded ops are those that autocast had already chosen.
        with torch._C._DisableAutocast():
            if (run := step.binding(self)) is None:
                with _ONE_TRACE:
                    run = self._program.bind(step.tensors())
                step.bind(self, run)
            run()

    def _result(self) -> Any:
        """Copies, since the next replay overwrites the recording's own."""
        outputs = [t.clone() if isinstance(t, Tensor) else t for t in self._outputs]
        return outputs[0] if self._structure.is_leaf() else tree_unflatten(outputs, self._structure)
