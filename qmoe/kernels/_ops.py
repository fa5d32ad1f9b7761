"""Each kernel under one name, which goes to C++ or to Triton by the device of its results."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from qmoe._runtime.devices import on_gpu
from qmoe.kernels._arguments import general_only
from qmoe.kernels._deferred import KernelCall, deferring
from qmoe.kernels.cpu import _elementwise, _matmuls, _ops

_Kernel = TypeVar("_Kernel", bound=Callable[..., None])


def _on_gpu(name: str) -> Callable[..., None]:
    """Triton is optional and slow to import, so that waits for the first call."""
    module = "qmoe.kernels.triton._ops"
    find = functools.cache(lambda: getattr(importlib.import_module(module), name))

    def kernel(*args: Any, **options: Any) -> None:
        if (tape := deferring.get()) is None or general_only.get():  # which a tape would forget
            find()(*args, **options)
        else:
            tape.calls.append(KernelCall(name, args, options))

    return kernel


def _on_either(on_cpu: _Kernel) -> _Kernel:
    gpu = _on_gpu(on_cpu.__name__)

    def kernel(out: Any, *args: Any, **options: Any) -> None:
        device = (out[0] if isinstance(out, tuple) else out).device
        (gpu if on_gpu(device) else on_cpu)(out, *args, **options)

    return cast(_Kernel, kernel)


add_scaled = _on_either(_ops.add_scaled)
attention = _on_either(_ops.attention)
causal_conv = _on_either(_ops.causal_conv)
embedding = _on_either(_matmuls.embedding)
experts = _on_either(_matmuls.experts)
gate = _on_either(_ops.gate)
indexer = _on_either(_ops.indexer)
linear = _on_either(_matmuls.linear)
mix = _on_either(_ops.mix)
outer = _on_either(_matmuls.outer)
quantize = _on_either(_ops.quantize)
rms_norm = _on_either(_ops.rms_norm)
route = _on_either(_matmuls.route)
scan = _on_either(_ops.scan)
sparse_attention = _on_either(_ops.sparse_attention)
sliced_linear = _on_either(_matmuls.sliced_linear)

# The PyTorch definitions of these serve the other device as they are.
argmax = _ops.argmax
elementwise = _elementwise.elementwise
map_input = _matmuls.map_input
microscale = _ops.microscale
pick = _ops.pick
place = _ops.place
round_weight = _matmuls.round_weight
spread = _ops.spread
sort = _on_gpu("sort")
write_paged = _on_gpu("write_paged")
