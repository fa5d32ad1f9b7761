"""CUDA graphs on a CPU. A capture changes nothing and may not talk to the host; a replay repeats
its launches on the same memory, without the Python between them. A copy to the host that is not
waited for holds no values.
"""

import contextlib
import functools
import threading
from types import SimpleNamespace
from unittest import mock

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from qmoe._runtime import transfers

ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided"}
TRANSFERS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "lift_fresh"}
TRANSFERS |= {"nonzero", "_unique2", "masked_select"}  # whose sizes depend on values


class InsideOps(TorchDispatchMode):
    """Runs what qmoe registers for CUDA, and sees the torch calls that it makes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
        if func.namespace == "qmoe":
            key = DispatchKey.CUDA if has(DispatchKey.CUDA) else DispatchKey.CPU
            with self:
                return func.redispatch(DispatchKeySet(key), *args, **kwargs)
        if has(DispatchKey.CompositeImplicitAutograd):  # reshape, say, may be a view or a copy
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.call(func.overloadpacket.__name__, func, args, kwargs)

    def call(self, name, func, args, kwargs):
        return func(*args, **kwargs)


class Graph(InsideOps):
    def __init__(self):
        super().__init__()
        self.launches = []

    def call(self, name, func, args, kwargs):
        masks = name.startswith("index") and any(
            getattr(t, "dtype", None) == torch.bool for t in tree_leaves(args[1])
        )
        if name in TRANSFERS or masks:
            refuse(name)
        if func._schema.is_mutable and name != "resize_":
            self.launches.append(functools.partial(func, *args, **kwargs))
            outs = tuple(kwargs[a.name] for a in func._schema.arguments if a.is_out) or args[:1]
            return outs if len(outs) > 1 else outs[0] if func._schema.returns else None
        results = func(*args, **kwargs)
        if name in ALLOCATIONS:  # no kernel has filled it yet, and torch may index by it
            return results.zero_()

        def again():
            for kept, new in zip(*map(tree_leaves, (results, func(*args, **kwargs))), strict=True):
                kept.copy_(new)

        if not (func.is_view or name == "resize_"):
            self.launches.append(again)
        return results

    @torch.inference_mode()
    def replay(self):
        for launch in self.launches:
            launch()


def refuse(what):
    raise RuntimeError(f"operation not permitted when stream is capturing: {what}")


@contextlib.contextmanager
def capture(graph, *_):
    run = GridExecutor.__call__

    def postpone(*args, **kwargs):
        graph.launches.append(functools.partial(run, *args, **kwargs))

    with (
        mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        ),
        mock.patch.object(GridExecutor, "__call__", postpone),
        mock.patch.object(torch.Tensor, "tolist", functools.partial(refuse, "tolist")),
        graph,
    ):
        yield


class InFlight(threading.local):
    """The copies to the host that this thread has queued since its last event."""

    def __init__(self):
        self.copies = []


in_flight = InFlight()


def start_copy(tensor):
    pinned = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else -(2**30))
    in_flight.copies.append((pinned, tensor.clone()))
    return pinned


class Event:
    def record(self):
        self.copies, in_flight.copies = in_flight.copies, []

    def synchronize(self):
        for pinned, values in self.copies:
            pinned.copy_(values)


@contextlib.contextmanager
def simulated(memory=80 << 30):
    properties = SimpleNamespace(total_memory=memory)
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, Stream=object, Event=Event),
        mock.patch.multiple(torch.cuda, current_stream=object, set_stream=lambda _: None),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(transfers, "_start_copy", start_copy),
    ):
        yield
