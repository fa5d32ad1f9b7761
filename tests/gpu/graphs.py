"""CUDA graphs on a CPU. A capture changes nothing and may not talk to the host; a replay repeats
its launches on the same memory, without the Python between them. A copy to the host that is not
waited for holds no values, and nor does one to the card on a stream that is not waited for.
"""

import contextlib
import functools
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor

from qmoe._runtime import devices, link, transfers
from qmoe.capture import _graphs
from qmoe.layers import _offloaded, _threshold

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
        if name == "copy_" and id(args[0]) in pinned_tensors:
            self.launches.append(functools.partial(queue_copy, in_flight, *args[:2]))
            return args[0]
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

    def pool(self):
        return id(self), 0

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
    """The copies that this thread has queued, and not yet waited for or put before an event."""

    def __init__(self):
        self.copies = []


in_flight, on_side_stream = InFlight(), InFlight()
pinned_tensors = weakref.WeakValueDictionary()


def pinned_like(tensor):
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype)
    return pinned_tensors.setdefault(id(pinned), pinned)


def queue_copy(queue, target, source):
    queue.copies.append((target, source.clone()))
    least = None if target.is_floating_point() else max(torch.iinfo(target.dtype).min, -(2**30))
    return target.fill_(torch.nan if least is None else least)


def start_copy(tensor):
    return queue_copy(in_flight, torch.empty_like(tensor), tensor)


class Stream:
    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _):
        while on_side_stream.copies:
            target, values = on_side_stream.copies.pop()
            target.copy_(values)


def on_host(function, *tensors):
    """There the CPU is itself again."""

    def with_cpu_kernels(*copies):
        with mock.patch.object(devices, "GPU_TYPES", {"meta"}):
            return function(*copies)

    return transfers.on_host(with_cpu_kernels, *tensors)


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
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, Stream=Stream, Event=Event),
        mock.patch.multiple(torch.cuda, current_stream=Stream, set_stream=lambda _: None),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=properties),
        mock.patch.object(torch.cuda, "stream", contextlib.nullcontext),
        mock.patch.multiple(torch.Tensor, record_stream=lambda *_: None),
        mock.patch.multiple(transfers, _start_copy=start_copy, pinned_like=pinned_like),
        mock.patch.object(_graphs, "pinned_like", pinned_like),
        mock.patch.object(link, "_start_upload", functools.partial(queue_copy, on_side_stream)),
        mock.patch.object(_offloaded, "on_host", on_host),
        mock.patch.object(_threshold, "on_host", on_host),
    ):
        yield
