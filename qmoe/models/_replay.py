"""Running a decode step's layers as one call, as a CUDA graph does on a GPU.

Python and dispatch cost as much as the kernels of a small model's decode step. So the first step
on a cache is recorded, and later ones replay it, for as long as nothing it depends on changes.
The kernels read the parameters in place, so a change of their values needs no new recording.
"""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qmoe.kernels import get_backend
from qmoe.kernels.cpu._tape import Tape
from qmoe.layers import KVCache

Run = Callable[[Tensor, KVCache], Tensor]


def with_replay(run: Run, layers: nn.Module, x: Tensor, cache: KVCache) -> Tensor:
    """``run(x, cache)``, which must do nothing but call `layers`."""
    if (
        torch.compiler.is_compiling()
        or x.shape[1] != 1
        or type(x) is not Tensor
        or not x.is_cpu
        or x.requires_grad
        or get_backend() == "torch"
    ):
        return run(x, cache)
    step: _Step | None = cache._recorded_step
    if step is None or not step.fits(layers, x, cache):
        cache._recorded_step = None
        step = _Step(layers, x)
        recorded = step.record(x, cache, run)
        cache._recorded_step = step
        return recorded
    y = step.replay(x, cache)
    return run(x, cache) if y is None else y


class _Fingerprint:
    """Everything about some modules that a recording has baked in."""

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())
        self.root, self.parameters = root, list(root.parameters())
        self.hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.hooks += [h for m in modules for h in (m._forward_hooks, m._forward_pre_hooks)]
        # Code that is not qmoe's may have effects that a replay would drop.
        self.plain = all(
            (type(m) is nn.ModuleList or type(m).__module__.startswith("qmoe."))
            and "forward" not in vars(m)
            for m in modules
        )
        self._dicts: list[Any] = [d for m in modules for d in (vars(m), m._modules, m._parameters)]
        self._values, self._memory = self._read_values(), self._read_memory()

    def _read_values(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))

    def _read_memory(self) -> list[object]:
        """What assigning to a parameter's ``.data`` can change."""
        facts = Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous
        return [list(map(fact, self.parameters)) for fact in facts]

    def unchanged(self) -> bool:
        values = self._read_values()
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and self._read_memory() == self._memory
        )


class _Step:
    def __init__(self, layers: nn.Module, x: Tensor) -> None:
        self.model = _Fingerprint(layers)
        self.tape: Tape | None = None
        with torch.inference_mode(False):  # so that it can be written to in either mode
            self.x = self.y = x.new_empty(x.shape)

    def _unobserved(self) -> bool:
        wants_grad = torch.is_grad_enabled() and any(p.requires_grad for p in self.model.parameters)
        return self.model.plain and not any(self.model.hooks) and not wants_grad

    def record(self, x: Tensor, cache: KVCache, run: Run) -> Tensor:
        self.layout = cache._layout()
        if not self._unobserved():
            return run(x, cache)
        tape = Tape(cache.lengths or [0] * len(x))
        with tape.record([self.x.copy_(x), *self.model.parameters]):
            self.y = run(self.x, cache)
        tape.need([self.y])
        self.tape = tape if tape.complete else None
        self.layout = cache._layout()
        return self.y.clone()

    def fits(self, layers: nn.Module, x: Tensor, cache: KVCache) -> bool:
        return (
            layers is self.model.root
            and (x.shape, x.dtype) == (self.x.shape, self.x.dtype)
            and cache._layout() == self.layout
            and self.model.unchanged()
        )

    def replay(self, x: Tensor, cache: KVCache) -> Tensor | None:
        """None if this step has to run in Python after all."""
        starts = cache._starts_with_room(1)
        if self.tape is None or starts is None or not self._unobserved():
            return None
        self.x.copy_(x)
        self.tape.play(starts)
        cache._advance(1)
        return self.y.clone()
