"""A script: prepared launches must hand CUDA's driver just what Triton's own launches do.

It needs a process of its own, in which `driver.c` stands in for libcuda.
"""

import ctypes
import re
from unittest import mock

import cards
import torch
import triton
from test_gpu_launches import CALLS
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

kernels, launches = {}, []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
def on_launch(config, function, parameters):
    header = re.search(r"\.entry \w+\((.*?)\)", kernels[function].asm["ptx"], re.DOTALL)[1]
    kinds = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", header)
    values = [
        (int.from_bytes(ctypes.string_at(parameters[i], int(bits) // 8), "little"), bool(pointer))
        for i, (bits, pointer) in enumerate(kinds)
    ]
    launches.append((function, ctypes.string_at(config, 28), values))  # grid, block, shared memory


def seen_by_the_driver(op, arguments):
    """With each address replaced by the order in which it first appears."""
    launches.clear()
    with mock.patch.object(torch.Tensor, "new_empty", keep_alive):
        results = op(*arguments)
    tensors = [t for t in tree_leaves((arguments, results)) if isinstance(t, torch.Tensor)]
    names = {t.data_ptr(): i for i, t in enumerate(tensors)}
    return [
        (*rest, [names.setdefault(v, len(names)) if pointer else v for v, pointer in values])
        for *rest, values in launches
    ]


def keep_alive(*args, new_empty=torch.Tensor.new_empty, kept=[], **options):  # noqa: B006
    kept.append(new_empty(*args, **options))
    return kept[-1]


def loaded(kernel, load=CompiledKernel._init_handles):
    load(kernel)
    kernels[kernel.function] = kernel


def main():
    library = ctypes.CDLL("libcuda.so.1")
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(
        on_launch, ctypes.c_void_p
    ).value
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda _: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    CompiledKernel._init_handles = loaded
    with cards.Interpreter().pretending():
        for name, (op, make) in CALLS.items():
            first = seen_by_the_driver(op, make())
            with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError(name)):
                assert seen_by_the_driver(op, make()) == first != [], name
    print(len(CALLS), "agree")


if __name__ == "__main__":
    main()
