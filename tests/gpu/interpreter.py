"""Triton's interpreter with its known faults mended, and with every access checked for bounds.

It holds bf16 and E4M3 as integers, multiplies those, and truncates where a card rounds. The mending
is here so that the kernels need no branch for it: what is tested is what is compiled.
"""

import contextlib
import copy
import ctypes
import warnings
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

NARROW = {"bf16": (torch.bfloat16, np.uint16), "fp8e4nv": (torch.float8_e4m3fn, np.uint8)}
OWN = {
    name: getattr(InterpreterBuilder, name)
    for name in (
        "binary_op",
        "cast_impl",
        "create_dot",
        "create_masked_load",
        "create_masked_store",
    )
}
_call, _patch_tensor = GridExecutor.__call__, interpreter._patch_lang_tensor
_patch_lang = interpreter._patch_lang
extents = []  # of the running kernel's tensors


def widened(handle):
    if not (narrow := NARROW.get(handle.dtype.scalar.name)):
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(narrow[0]).float()
    return TensorHandle(values.numpy(), tl.float32)


def cast(builder, source, target, *_):
    if not (narrow := NARROW.get(target.scalar.name)):
        return OWN["cast_impl"](builder, widened(source), target)
    values = torch.from_numpy(np.array(widened(source).data, dtype=np.float32)).to(narrow[0])
    bits = values.view(torch.int16 if narrow[1] is np.uint16 else torch.uint8)
    return TensorHandle(bits.numpy().view(narrow[1]), target.scalar)


def dot(builder, a, b, *rest):
    return OWN["create_dot"](builder, widened(a), widened(b), *rest)


def binary(builder, a, b, op):
    """It gives a comparison's result the type of the operands, which a broadcast then believes."""
    result = OWN["binary_op"](builder, widened(a), widened(b), op)
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return cast(builder, result, a.dtype) if a.dtype.scalar.name in NARROW else result


def check_bounds(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        low, high = int(addresses.min()), int(addresses.max())
        assert any(start <= low and high < stop for start, stop in extents), "out of bounds"


def load(builder, pointers, mask, other, *rest):
    check_bounds(pointers, mask)
    return OWN["create_masked_load"](builder, pointers, mask, other, *rest)


def store(builder, pointers, values, mask, *rest):
    check_bounds(pointers, mask)
    return OWN["create_masked_store"](builder, pointers, values, mask, *rest)


def extent(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def call(executor, *args, **kwargs):
    extents[:] = [extent(t) for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.numel()]
    patched = set()

    def patch_once(function):
        """It would patch all of the language again at each call of a helper."""
        visible = {id(value) for value in function.__globals__.values()} & {id(tl), id(tl.core)}
        if not visible <= patched:
            patched.update(visible)
            return _patch_lang(function)

    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
    ):
        warnings.filterwarnings("ignore", "All-NaN")
        _call(executor, *args, **kwargs)
    return Compiled(executor, args)


class Compiled:
    """What a launch returns on a card: a kernel that takes addresses in place of tensors."""

    def __init__(self, executor, args):
        self.executor, (leaves, self.structure) = copy.copy(executor), tree_flatten(args)
        self.sizes = [
            (extent(t)[1] - t.data_ptr(), t.dtype) if isinstance(t, torch.Tensor) else None
            for t in leaves
        ]

    def __getitem__(self, grid):
        def at(address, size):
            if size is None or isinstance(address, torch.Tensor):
                return address
            memory = (ctypes.c_char * max(size[0], size[1].itemsize)).from_address(address)
            return torch.frombuffer(memory, dtype=size[1])

        def run(*args):
            self.executor.grid, pairs = grid, zip(tree_leaves(args), self.sizes, strict=True)
            self.executor(*tree_unflatten([at(*pair) for pair in pairs], self.structure))

        return run


def patch_tensor(tensor, scope):
    """Triton 3.6 fails on a loop's run-time bounds with numpy 2.4."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


@contextlib.contextmanager
def mended():
    with (
        mock.patch.multiple(
            InterpreterBuilder,
            binary_op=binary,
            cast_impl=cast,
            create_fp_to_fp=cast,
            create_dot=dot,
            create_masked_load=load,
            create_masked_store=store,
        ),
        mock.patch.multiple(
            GridExecutor,
            __call__=call,
            _init_args_hst=lambda _, args, kwargs: (args, kwargs),  # they are on the host already
            _restore_args_dev=lambda *_: None,
        ),
        mock.patch.object(interpreter, "_patch_lang_tensor", patch_tensor),
        # It takes a third of the time, to feed an assertion that is switched off.
        mock.patch.multiple(TritonSemantic, binary_op_sanitize_overflow_impl=lambda *_: None),
    ):
        yield
