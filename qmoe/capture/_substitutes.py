"""qmoe's kernels in place of small ops of torch. They give its bits, and spare a tape a break."""

from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS
from qmoe.capture._trace import Call
from qmoe.kernels import Tape, ops

aten = torch.ops.aten

_BINARY = {getattr(aten, name).Tensor: name for name in ("add", "sub", "mul", "div")}
_COPIES = aten._to_copy.default, aten.clone.default
_LARGEST = 1 << 16  # elements; torch's own loops are as quick on more


def as_add_scaled(call: Call) -> Call:
    """A residual sum or a scaling as qmoe's op, on either device. Other calls stay."""
    op, args = call.op, call.args
    if call.kwargs or len(args) != 2:
        return call
    x, y = args
    if op in (aten.add.Tensor, aten.add_.Tensor) and isinstance(y, Tensor):
        tensors, operands = [x, y], [x, y, 1.0]
    elif op in (aten.mul.Tensor, aten.mul_.Tensor) and type(y) is float:
        tensors, operands = [x], [None, x, y]
    else:
        return call
    out = call.results.get(0, x)
    alike = all(
        isinstance(t, Tensor) and (t.shape, t.dtype) == (out.shape, out.dtype) and t.is_contiguous()
        for t in (*tensors, out)
    )
    if not alike or out.dtype not in FLOATS or any(t.is_neg() for t in tensors):
        return call
    return Call(torch.ops.qmoe.add_scaled.default, operands, {}, {0: out})


def as_elementwise(call: Call) -> Tape | None:
    """A CPU tape for a cast, a concatenation or simple arithmetic, if the kernel can do it."""
    out = call.results.get(0)
    if out is None or out.numel() > _LARGEST or not (parts := _elementwise_parts(call, out)):
        return None
    with (tape := Tape()).record():
        return tape if all(ops.elementwise(*part) for part in parts) else None


def _elementwise_parts(call: Call, out: Tensor) -> list[tuple[Any, ...]]:
    op, (x, *rest) = call.op, call.args or [None]
    if op in _COPIES:
        return [(out, "copy", x)]
    if call.kwargs:
        return []
    if op is aten.cat.default and all(piece.ndim == out.ndim for piece in x):
        dim = rest[0] if rest else 0
        places = out.split([piece.shape[dim] for piece in x], dim)
        return [(place, "copy", piece) for place, piece in zip(places, x, strict=True)]
    if op is aten.neg.default:
        return [(out, "mul", x, -1.0)]
    if op in _BINARY and len(rest) == 1 and isinstance(x, Tensor) and isinstance(rest[0], Tensor):
        # A narrower result means that torch has rounded an operand without dimensions first.
        exact = torch.promote_types(x.dtype, rest[0].dtype) == out.dtype
        return [(out, _BINARY[op], x, rest[0])] if exact else []
    if out.dtype != torch.float32 or not isinstance(x, Tensor):
        return []  # in 16 bits, torch rounds constants and partial results in ways of its own
    if op in _BINARY and len(rest) == 1 and float(rest[0]) == rest[0]:  # or it would round twice
        return [(out, _BINARY[op], x, float(rest[0]))]
    if op is aten.pow.Tensor_Scalar and rest == [2]:
        return [(out, "mul", x, x)]
    return [(out, "rsqrt", x)] if op is aten.rsqrt.default else []
