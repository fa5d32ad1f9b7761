"""One function per kernel. Each packs a struct of src/api.h, field by field, and makes the call.

Shapes, dtypes and devices have been checked by `qmoe.functional`; nothing here is safe without it.
"""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe.formats._scheme import Scheme
from qmoe.kernels.cpu import _library as library
from qmoe.kernels.cpu._tape import recording

# A weight as ops take it: codes or floats, scale, offset, and the scheme's name or "" for floats.
FlatWeight = tuple[Tensor, Tensor | None, Tensor | None, str]

_DTYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.int8: 3,
    torch.uint8: 4,
    torch.int32: 5,
    torch.int64: 6,
}
_FLOATING, _INT8_PER_BLOCK, _INT8_PER_TOKEN = range(3)


class _Call:
    """A struct in the making. It starts with the arrays that the kernel only writes."""

    __slots__ = ("fields", "outputs", "tensors")

    def __init__(self, *arrays: Tensor | None, outputs: int = 1) -> None:
        self.fields: list[int] = []
        self.tensors: list[Tensor] = []  # keeps contiguous copies alive too
        self.outputs = outputs
        self.arrays(arrays)

    def arrays(self, tensors: Sequence[Tensor | None]) -> None:
        for tensor in tensors:
            if tensor is None:
                self.fields += (0, 0)
            else:
                self.tensors.append(tensor := tensor.contiguous())
                if not (address := tensor.data_ptr()) and tensor.numel():
                    raise ValueError(f"a {list(tensor.shape)} tensor has had its storage freed")
                self.fields += (address, _DTYPES[tensor.dtype])

    def weight(
        self, weight: FlatWeight, k: int, coded_input: bool = False, rounding: int = 0
    ) -> None:
        self.arrays(weight[:3])
        group, activations = k, _FLOATING
        if weight[3]:
            scheme = Scheme.parse(weight[3])
            group = min(scheme.group_size or k, k)
            if coded_input or scheme.activations == "int8":
                activations = _INT8_PER_TOKEN if scheme.per_token else _INT8_PER_BLOCK
        self.fields += (weight[0].shape[-2], k, group, activations, rounding)

    def run(self, kernel: str, *sizes: int, real: float = 0.0, keep: object = None) -> None:
        """`real` is the closing double of the structs that have one; the others never read it."""
        packed = struct.pack(f"{len(self.fields) + len(sizes)}qd", *self.fields, *sizes, real)
        library.run(kernel, packed)
        if tape := recording.get():
            tape.need(self.tensors[self.outputs :])
            tape.give(self.tensors[: self.outputs])
            tape.append(kernel, packed, keep)


def linear(
    out: Tensor,
    x: Tensor,
    weight: FlatWeight,
    bias: Tensor | None,
    ends: Tensor | None = None,
    x_scale: Tensor | None = None,
    round_weight: bool = False,
) -> None:
    k = x.shape[-1]
    call = _Call(out, x, x_scale, bias, ends)
    call.weight(weight, k, x_scale is not None, _DTYPES[x.dtype] if round_weight else 0)
    call.run("qmoe_linear", x.numel() // k, 1 if ends is None else ends.shape[0])


def experts(
    out: Tensor, x: Tensor, ids: Tensor, mixing: Tensor, gate_up: FlatWeight, down: FlatWeight
) -> None:
    hidden = x.shape[-1]
    count, both, _ = gate_up[0].shape
    call = _Call(out, x, ids, mixing)
    call.weight(gate_up, hidden)
    call.weight(down, both // 2)
    call.run("qmoe_experts", x.numel() // hidden, ids.shape[-1], count)


def route(
    out: tuple[Tensor, Tensor], x: Tensor, weight: Tensor, top_k: int, renormalize: bool
) -> None:
    hidden = x.shape[-1]
    call = _Call(*out, x, outputs=2)
    call.weight((weight, None, None, ""), hidden)
    call.run("qmoe_route", x.numel() // hidden, top_k, renormalize)


def embedding(out: Tensor, ids: Tensor, weight: FlatWeight) -> None:
    call = _Call(out, ids)
    call.weight(weight, out.shape[-1])
    call.run("qmoe_embedding", ids.numel())


def round_weight(out: FlatWeight, source: Tensor) -> None:
    k = source.shape[-1]
    call = _Call(source, outputs=0)
    call.weight(out, k)
    call.run("qmoe_round_weight", source.numel() // k)


def swiglu_quant(
    out: tuple[Tensor, Tensor],
    x: Tensor,
    smooth: Tensor | None,
    offsets: Tensor | None,
    ends: Tensor | None,
    dynamic: bool,
) -> None:
    codes, scale = out
    groups = 1 if ends is None else ends.shape[0]
    call = _Call(codes, scale, x, smooth, offsets, ends, outputs=2)
    call.run("qmoe_swiglu_quant", scale.numel(), codes.shape[-1], groups, dynamic)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    width = x.shape[-1]
    _Call(out, x, weight).run("qmoe_rms_norm", x.numel() // width, width, real=eps)


def add_scaled(out: Tensor, x: Tensor, y: Tensor, alpha: float) -> None:
    _Call(out, x, y).run("qmoe_add_scaled", x.numel(), real=alpha)


def attention(
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    frequencies: Tensor,
    slots: Sequence[int],
    starts: Sequence[int],
    scale: float,
) -> None:
    batch, length, heads, dim = q.shape
    count, kv_heads, capacity, _ = keys.shape
    call = _Call(out, q, k, v, keys, values, frequencies)
    lists = [array("q", slots), array("q", starts)]  # a tenth of the cost of two tensors
    if tape := recording.get():
        tape.give((keys, values, frequencies))
        lists[1] = tape.share_starts(lists[1])
    for indices in lists:
        call.fields += (indices.buffer_info()[0], _DTYPES[torch.int64])
    sizes = batch, length, heads, kv_heads, dim, count, capacity
    call.run("qmoe_attention", *sizes, real=scale, keep=lists)
