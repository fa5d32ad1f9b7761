"""The loop under every matmul: one tile of ``W @ x.T``.

The weight is the left operand, since the tensor cores take that one from registers, where codes are
decoded, and allow the right one to be as narrow as eight tokens.
"""

import triton
import triton.language as tl

from qmoe.kernels.triton._inputs import Rows
from qmoe.kernels.triton._numbers import decode, dot
from qmoe.kernels.triton._weights import Stack, dequantized, load_codes, load_offset, load_scale


@triton.jit
def _nibbles(codes: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    """Bytes as twice as many bf16. A byte's two share a word, so an instruction serves both."""
    pairs = codes.to(tl.uint32) * 0x1001  # the nibbles, each at the bottom of a half
    if CODING == "fp4":  # bf16's leading bits, but for the exponent's bias
        pairs = ((pairs & 0x70007) << 6) | ((pairs & 0x80008) << 12)
    else:  # the last bits of 128
        pairs = (pairs & 0xF000F) ^ (0x43004300 if CODING == "int4" else 0x43084308)
    halves = tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    values = halves.to(tl.bfloat16, bitcast=True)
    if CODING == "fp4":
        values *= tl.full((), 2.0**126, tl.float32).to(tl.bfloat16)
    else:
        values -= tl.full((), 136.0, tl.float32).to(tl.bfloat16)
    return values


@triton.jit
def _operand(codes: tl.tensor, other: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Codes as the tensor cores take them beside `other`. Every code is exact in bf16."""
    if W.nibbles:
        values = _nibbles(codes, W.coding)
    elif W.coding == "float" or other.dtype == tl.int8:
        values = codes
    elif W.coding == "int8":
        values = codes.to(tl.bfloat16)
    else:
        values = decode(codes, W.coding).to(tl.bfloat16)
    return values


@triton.jit
def _zeros(T: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if T.slices == 1:
        sums = tl.zeros((T.outputs, T.rows), DTYPE)
    else:
        sums = tl.zeros((T.slices, T.outputs, T.rows), DTYPE)
    return sums


@triton.jit
def _factored(
    x: Rows,
    m: tl.tensor,
    w: Stack,
    g: tl.tensor,
    n: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """The codes meet the activations as they are. What scales a whole row is left to the caller."""
    CODED: tl.constexpr = x.data.dtype.element_ty == tl.int8
    SUMS: tl.constexpr = tl.int32 if CODED and not W.nibbles else tl.float32
    total = _zeros(T, SUMS if T.method == "whole" else tl.float32)
    for start in range(0, W.k, T.step * T.slices):
        first = tl.cast(start, tl.int32)
        if T.slices > 1:
            first += tl.arange(0, T.slices)[:, None, None] * T.step
        k = first + tl.arange(0, T.step)[:, None]
        b = tl.load(x.data + m * W.k + k, k < W.k, other=0.0)
        if CODED and W.nibbles:  # spreading nibbles to bytes takes more instructions than to bf16
            b = b.to(tl.bfloat16)
        a = _operand(load_codes(w, g, n, first, W, T.step), b, W)
        if T.method == "whole":
            total = dot(a, b, total)
        else:
            sums = dot(a, b, _zeros(T, SUMS)).to(tl.float32)
            if w.offset is not None:
                offset = load_offset(w, g, n, first, W)
                sums += offset * tl.sum(b.to(tl.float32), -2, keep_dims=True)
            if W.groups > 1:
                sums *= load_scale(w, g, n, first, W)
            if T.block > 0:
                at = m * ((W.k + T.block - 1) // T.block) + first // T.block
                sums *= tl.load(x.scale + at, first < W.k, other=0.0)
            total += sums
    if T.slices > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def _expanded(
    x: Rows,
    m: tl.tensor,
    w: Stack,
    g: tl.tensor,
    n: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    total = _zeros(T, tl.float32)
    for start in range(0, T.depth, T.step):
        i = start + tl.arange(0, T.step)
        across, down = i[None, :].to(tl.int64), i[:, None]
        if T.transposed:
            a = dequantized(w, g, tl.minimum(across, T.depth - 1) + T.first, n, W, T.rounding)
        else:
            a = dequantized(w, g, n, across, W, T.rounding)
        total = dot(a, tl.load(x.data + m * T.depth + down, down < T.depth, other=0.0), total)
    return total


@triton.jit
def exact_sums(
    x: Rows,
    rows: tl.tensor,
    w: Stack,
    bias: tl.tensor,
    g: tl.tensor,
    outputs: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """`product` of int8 codes in int32, before any scale."""
    sums = _factored(x, rows[None, :], w, g, outputs[:, None], W, T)
    if bias is not None:
        sums += tl.load(bias + g * W.n + outputs[:, None])
    return sums


@triton.jit
def product(
    x: Rows,
    rows: tl.tensor,
    w: Stack,
    bias: tl.tensor,
    g: tl.tensor,
    outputs: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """fp32 ``[outputs, rows]`` of ``W[g] @ x.T + bias[g]``. All int64 indices must be in range."""
    m, n = rows[None, :], outputs[:, None] + (0 if T.transposed else T.first)
    if bias is not None:
        added = tl.load(bias + g * W.n + n)
    if T.method == "expanded":
        y = _expanded(x, m, w, g, n, W, T)
    else:
        y = _factored(x, m, w, g, n, W, T)
        if bias is not None and bias.dtype.element_ty == tl.int32:
            y = y.to(tl.int64) + added
        y = y.to(tl.float32)
        if w.scale is not None and W.groups == 1:
            y *= load_scale(w, g, n, 0, W)
        if w.row_scale is not None:
            y *= tl.load(w.row_scale + g * W.n + n)
        if x.scale is not None and T.block == 0:
            y *= tl.load(x.scale + m)
    if bias is not None and bias.dtype.element_ty != tl.int32:
        y += added.to(tl.float32)
    return y
