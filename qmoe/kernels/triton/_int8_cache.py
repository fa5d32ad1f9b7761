"""The rows of an int8 cache, as `functional/_int8_cache.py` defines them."""

import triton
import triton.language as tl

from qmoe.kernels.triton._numbers import as_float, nearest_int8, scales_for, size_bits


@triton.jit
def hadamard(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Of ``[heads, channels]``, in runs of `RUN` channels."""
    i = tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape)
    for bit in tl.static_range(16):
        if 1 << bit < RUN:
            other = tl.gather(x, i ^ (1 << bit), 1)
            x = tl.where((i & (1 << bit)) == 0, other + x, other - x)
    return x * RUN**-0.5


@triton.jit
def store_rows(rows: tl.tensor, x: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> None:
    """Quantize ``[heads, channels]``, which is zero beyond `DIM`, into `rows`, ``[heads, 1]``."""
    multiplier, scale = scales_for(tl.max(size_bits(x), 1)[:, None], 127)
    i, byte = tl.arange(0, x.shape[1])[None, :], tl.arange(0, 4)[None, :]
    tl.store(rows + i, nearest_int8(x * multiplier, 127), mask & (i < DIM))
    tl.store(rows + DIM + byte, (scale.to(tl.int32, bitcast=True) >> 8 * byte).to(tl.int8), mask)


@triton.jit
def load_scales(rows: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """By bytes, since a scale need not be aligned."""
    bits = tl.zeros(rows.shape, tl.int32)
    for byte in tl.static_range(4):
        bits |= (tl.load(rows + DIM + byte, mask, other=0).to(tl.int32) & 0xFF) << 8 * byte
    return as_float(bits)
