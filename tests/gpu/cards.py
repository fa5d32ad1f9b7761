"""A GPU and its two stand-ins, on which CPU tensors take the GPU's path."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import graphs
import interpreter
import machine_code
import torch
import triton
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget

import qmoe
from qmoe._runtime import devices
from qmoe.functional import _op
from qmoe.kernels import _backend
from qmoe.kernels.triton import _launch

SHARED_MEMORY = {8: 99 * 1024, 9: 227 * 1024}  # sm_86 and sm_89 have less than sm_80


class Real:
    device, runs = "cuda", True

    @property
    def generation(self):
        return torch.cuda.get_device_capability()[0]

    @contextlib.contextmanager
    def active(self):
        assert qmoe.get_backend(self.device) == "triton"
        yield

    def put(self, value):
        """With its strides, gaps included."""

        def move(tensor):
            copy = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device
            )
            return copy.copy_(tensor)

        return tree_map_only(torch.Tensor, move, value)

    def run(self, op, *args, **kwargs):
        with self.active():
            result = op(*self.put(args), **self.put(kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)

    @contextlib.contextmanager
    def launches(self):
        """The names of the kernels that start within the block, in any op."""
        names = []

        def noting(kernel, grid):
            names.append(kernel.__name__)
            return find(kernel, grid)

        find = triton.KernelInterface.__getitem__
        with mock.patch.object(triton.KernelInterface, "__getitem__", noting), self.unprepared():
            yield names

    @contextlib.contextmanager
    def unprepared(self):
        """Every call of an op works its launches out anew."""
        with mock.patch.object(_op, "signature_of", return_value=None):
            yield

    def and_definition(self, op, *args, **kwargs):
        with qmoe.use_backend("torch"):
            expected = op(*Interpreter().put(args), **kwargs)
        actual = self.run(op, *args, **kwargs)
        return actual if self.runs else expected, expected


class Interpreter(Real):
    device, generation = "cpu", 9

    @contextlib.contextmanager
    def pretending(self):
        capability = self.generation, 0
        with (
            mock.patch.object(devices, "GPU_TYPES", {"cpu", "meta"}),
            mock.patch.object(_backend, "_default_on_gpu", return_value="triton"),
            mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
        ):
            _launch.generation.cache_clear()
            yield

    @contextlib.contextmanager
    def active(self):
        with self.pretending(), interpreter.mended(), graphs.simulated():
            yield


class Compiler(Interpreter):
    """Each launch is compiled just as it would be on a card, and `compiled` gets the result.

    Attributes:
        real_sizes: then no kernel may spill. At a test's odd sizes, that holds for the fast ones.
    """

    runs, real_sizes = False, False

    def __init__(self, architecture):
        self.architecture, self.generation, self.compiled = architecture, architecture // 10, []

    def put(self, value):
        return value

    @contextlib.contextmanager
    def active(self):
        driver = SimpleNamespace(
            get_current_device=lambda: self.architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", self.architecture, 32),
        )
        run = triton.JITFunction.run

        def compile_only(kernel, *args, warmup, **options):
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            assert len({t.device for t in tensors}) == 1
            self.compiled.append(result := run(kernel, *args, warmup=True, **options))
            assert result.metadata.shared <= SHARED_MEMORY.get(self.generation, SHARED_MEMORY[8])
            lean = self.real_sizes or ".fast." in kernel.fn.__module__
            assert not (faults := machine_code.faults(result, lean)), f"{kernel.__name__}: {faults}"

        with (
            self.pretending(),
            mock.patch.object(triton.runtime.driver, "_active", driver),
            mock.patch.object(triton.JITFunction, "run", compile_only),
            # So that torch, between the kernels, meets no wild index.
            mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        ):
            yield

    @contextlib.contextmanager
    def on_meta(self):
        """There tensors cost no memory, have no values, and refuse to mix with the CPU's."""
        with self.active(), graphs.InsideOps():
            yield
