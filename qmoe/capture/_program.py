"""Turning traced calls into something to replay: a tape on a CPU, and CUDA graphs on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from qmoe._runtime.devices import on_gpu
from qmoe.capture._graphs import Action, Graphs, HostCall
from qmoe.capture._substitutes import as_add_scaled, as_elementwise
from qmoe.capture._trace import Call, Slot, Tracer, outputs_of, substitute
from qmoe.functional import kernel_of
from qmoe.kernels import GpuTape, Tape

_Part = Action | Tape | GpuTape


class Program:
    """A step's calls. Those that do not touch the cache are prepared once, for all caches."""

    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self._calls, self._device = calls, device
        self._prepared: dict[int, _Part] = {}

    def bind(self, cache: Mapping[Hashable, Tensor]) -> Action:
        """What runs the step on a cache that has these tensors."""
        slots = {Slot(name): tensor for name, tensor in cache.items()}
        actions = []
        for i, call in enumerate(self._calls):
            if not call.on_cache:
                if i not in self._prepared:
                    self._prepared[i] = self._prepare(call)
                actions.append(self._prepared[i])
                continue
            args = substitute(call.args, Slot, slots.__getitem__)
            values = substitute(call.kwargs.values(), Slot, slots.__getitem__)
            kwargs = dict(zip(call.kwargs, values, strict=True))
            if call.views:
                slots |= zip(call.views, outputs_of(call.op(*args, **kwargs)), strict=True)
            else:
                actions.append(self._prepare(call._replace(args=args, kwargs=kwargs)))
        steps = _joined(actions)
        return (
            Graphs(steps, self._device) if on_gpu(self._device) else functools.partial(_run, steps)
        )

    def _prepare(self, call: Call) -> _Part:
        if call.on_host:
            return HostCall(call.op, call.args, call.results[0])
        if not isinstance(call.op, OpOverload):
            return lambda: call.results[0].copy_(call.op(*call.args))
        call = as_add_scaled(call)
        if not on_gpu(self._device) and (small := as_elementwise(call)):
            return small
        if call.kwargs or (kernel := kernel_of(call.op, call.args, self._device)) is None:
            return _torch_action(call)
        results = tuple(call.results.values())
        filled = results if len(results) > 1 else results[0] if results else None
        action, tape = (
            functools.partial(kernel, filled),
            GpuTape() if on_gpu(self._device) else Tape(),
        )
        with Tracer(self._device, (), {}) as torch_ops, tape.record():
            action()
        # A kernel that needs torch's help, to make an input contiguous say, cannot go on a tape.
        untaped = torch_ops.calls or torch_ops.refusal or (type(tape) is GpuTape and not tape.calls)
        return action if untaped else tape


def _run(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def _joined(parts: Sequence[_Part]) -> list[Action]:
    """Kernels that follow each other share a tape: one team of threads, or fused launches."""
    steps: list[Action] = []
    tape: Any = None
    for part in parts:
        if not isinstance(part, Tape | GpuTape):
            steps += part.actions() if isinstance(part, HostCall) else [part]
            tape = None
            continue
        if tape is None:
            steps.append((tape := type(part)()).play)
        tape.extend(part)
    return steps


@functools.cache
def _out_variant(op: OpOverload) -> tuple[OpOverload, list[str]] | None:
    """The overload that writes into given tensors, and its names for them."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]

    if ("reduction", "int") in inputs(op):  # a loss's would resize `out`, or leave it unreduced
        return None
    for name in op.overloadpacket.overloads() if op.namespace == "aten" else ():
        other = getattr(op.overloadpacket, name)
        outs = [a.name for a in other._schema.arguments if a.is_out]
        # A generated one only computes and copies.
        if outs and torch.Tag.generated not in other.tags and inputs(other) == inputs(op):
            return other, outs
    return None


def _torch_action(call: Call) -> Action:
    op, args, kwargs, results = call[:4]
    if not results:
        return functools.partial(op._op, *args, **kwargs)
    if (variant := _out_variant(op)) and len(variant[1]) == len(results) == len(op._schema.returns):
        outs = dict(zip(variant[1], results.values(), strict=True))
        return functools.partial(variant[0]._op, *args, **kwargs, **outs)

    def compute_and_copy() -> None:
        outputs = outputs_of(op._op(*args, **kwargs))
        for i, kept in results.items():
            if outputs[i].shape != kept.shape:
                raise RuntimeError(f"the shape of a result of {op} has changed")
            kept.copy_(outputs[i])

    return compute_and_copy
