"""Running a decode step as one call: a tape of kernel calls on a CPU, and a CUDA graph on a GPU.

Python and dispatch cost as much as the kernels of a small model's decode step. So the first step
on a cache is recorded, and later ones replay it, for as long as nothing it depends on changes.
The kernels read the parameters in place, so a change of their values needs no new recording.
"""

import contextlib
import gc
import operator
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qmoe._runtime.devices import capturing, on_gpu
from qmoe.kernels import BadValueError, Tape, get_backend
from qmoe.layers import KVCache

Run = Callable[[Tensor, KVCache], Tensor]

_TORCH_MODULES = nn.ModuleList, nn.Embedding, nn.LayerNorm
_OUR_MODULES = "qmoe.layers.", "qmoe.models."  # not those that talk to other processes
_ONE_CAPTURE = threading.Lock()
_BOOKKEEPING = frozenset(vars(nn.Module()))  # attributes that every module has


def with_replay(run: Run, parts: Sequence[object], x: Tensor, cache: KVCache) -> Tensor:
    """``run(x, cache)``, which must depend on nothing but `parts`: modules, and frozen values."""
    if (
        torch.compiler.is_compiling()
        or x.shape[1] != 1
        or type(x) is not Tensor
        or x.requires_grad
        or get_backend(x.device) == "torch"
        or (on_gpu(x.device) and (capturing() or os.environ.get("QMOE_CUDA_GRAPHS") == "0"))
    ):
        return run(x, cache)
    step: _Step | None = cache._recorded_step
    if step is None or not step.fits(parts, x, cache):
        kind = _GraphStep if on_gpu(x.device) else _TapeStep
        step = cache._recorded_step = kind(parts, x, cache)
    return run(x, cache) if step.model.needs_python() else step.run(run, x, cache)


class _Fingerprint:
    """Everything about some modules that a recording has baked in."""

    def __init__(self, parts: Sequence[object]) -> None:
        modules = [m for part in parts if isinstance(part, nn.Module) for m in part.modules()]
        self.parts = parts
        self.parameters = [p for m in modules for p in m._parameters.values() if p is not None]
        self._hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._hooks += [h for m in modules for h in (m._forward_hooks, m._forward_pre_hooks)]
        self._all_ours = all(
            (type(m) in _TORCH_MODULES or type(m).__module__.startswith(_OUR_MODULES))
            and "forward" not in vars(m)
            for m in modules
        )
        self._dicts: list[Any] = [d for m in modules for d in (vars(m), m._modules, m._parameters)]
        keys = [d.keys() - _BOOKKEEPING for d in self._dicts]
        self._owners = [d for d, own in zip(self._dicts, keys, strict=True) for _ in own]
        self._keys = [key for own in keys for key in own]
        self._values = list(map(dict.get, self._owners, self._keys))
        self._facts = self._read_facts()

    # These run at every step, so they leave the looping to map().
    def _read_facts(self) -> list[list[int]]:
        """How many entries there are, and what assigning to a parameter's ``.data`` can change."""
        facts = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous
        return [list(map(len, self._dicts)), *(list(map(f, self.parameters)) for f in facts)]

    def unchanged(self) -> bool:
        values = map(dict.get, self._owners, self._keys)
        return all(map(operator.is_, values, self._values)) and self._read_facts() == self._facts

    def needs_python(self) -> bool:
        """Whether a replay would drop something: a hook, a user's module, or the autograd graph."""
        wants_grad = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters)
        return wants_grad or not self._all_ours or any(self._hooks)


class _Step(ABC):
    def __init__(self, parts: Sequence[object], x: Tensor, cache: KVCache) -> None:
        self.model, self.layout = _Fingerprint(parts), cache._layout()
        self.backend = get_backend(x.device)
        with torch.inference_mode(False):  # so that it can be written to in either mode
            self.x = self.y = x.new_empty(x.shape)

    def fits(self, parts: Sequence[object], x: Tensor, cache: KVCache) -> bool:
        return (
            list(map(id, parts)) == list(map(id, self.model.parts))
            and get_backend(x.device) == self.backend
            and (x.shape, x.dtype, x.device) == (self.x.shape, self.x.dtype, self.x.device)
            and cache._layout() == self.layout
            and self.model.unchanged()
        )

    @abstractmethod
    def run(self, run: Run, x: Tensor, cache: KVCache) -> Tensor: ...


class _TapeStep(_Step):
    tape: Tape | None = None

    def run(self, run: Run, x: Tensor, cache: KVCache) -> Tensor:
        self.x.copy_(x)
        if self.tape is None:
            tape = Tape(cache.lengths or [0] * len(x))
            with tape.record([self.x, *self.model.parameters]):
                self.y = run(self.x, cache)
            tape.need([self.y])
            self.tape, self.layout = tape, cache._layout()
        elif self.tape.complete and (starts := cache._starts_with_room(1)):
            try:
                self.tape.play(starts)
            except BadValueError:
                return run(x, cache)  # raises, and says which value it was
            cache._advance(1)
        else:
            return run(x, cache)
        return self.y.clone()


class _GraphStep(_Step):
    """The first step compiles the kernels and sends the constants, which a capture could not."""

    graph: torch.cuda.CUDAGraph | None = None
    index: Tensor | None = None  # of the cache's rows, kept since the graph reads it

    def run(self, run: Run, x: Tensor, cache: KVCache) -> Tensor:
        self.x.copy_(x)
        if self.index is None or not cache._starts_with_room(1):
            y = run(self.x, cache)
            self.graph, self.index, self.layout = (
                None,
                cache._batch.index(x.device),
                cache._layout(),
            )
            return y
        with torch.cuda.device_of(x):
            if self.graph is None:
                self.graph = self._capture(run, cache)
            else:
                cache._advance(1)
            self.graph.replay()
        return self.y.clone()

    def _capture(self, run: Run, cache: KVCache) -> torch.cuda.CUDAGraph:
        """This advances the host's count of the cache, but runs nothing."""
        graph, self.index = torch.cuda.CUDAGraph(), cache._batch.index(self.x.device)
        cache._batch.recording = True
        try:
            with _capturing_into(graph), torch.inference_mode():
                self.y = run(self.x, cache)
        finally:
            cache._batch.recording = False
        return graph


@contextlib.contextmanager
def _capturing_into(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """A capture is spoiled if another starts, or if the collector frees an old graph meanwhile."""
    # In inference mode, torch 2.10 leaves state behind that no later capture outside it can use.
    with _ONE_CAPTURE, torch.inference_mode(False):
        collecting = gc.isenabled()
        gc.disable()
        try:
            # torch's own capture stream belongs to whichever card first needed it.
            with torch.cuda.graph(graph, None, torch.cuda.Stream(), "thread_local"):
                yield
        finally:
            if collecting:
                gc.enable()
