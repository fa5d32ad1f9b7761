"""Decoding 16-bit words of codes into planes: plane `j` holds code `j` of every word, as bf16."""

from typing import Any

import triton
import triton.language as tl

from qmoe.kernels.triton._numbers import decode

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Each register holds two words. `lop3` with 0xEA is (a & b) | c. Adding -0 changes no product.

# 0x4300 | nibble is 128 + nibble, and $6 brings that down to code + offset.
INT4 = tl.constexpr("""{
.reg .b32 a, b, c, d, one, zero;
mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000;
shr.u32 b, $4, 4; shr.u32 c, $4, 8; shr.u32 d, $4, 12;
lop3.b32 a, $4, 0x000F000F, 0x43004300, 0xEA; lop3.b32 b, b, 0x000F000F, 0x43004300, 0xEA;
lop3.b32 c, c, 0x000F000F, 0x43004300, 0xEA; lop3.b32 d, d, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 a, a, one, $6; fma.rn.bf16x2 b, b, one, $6;
fma.rn.bf16x2 c, c, one, $6; fma.rn.bf16x2 d, d, one, $6;
fma.rn.bf16x2 a, a, $5, zero; fma.rn.bf16x2 b, b, $5, zero;
fma.rn.bf16x2 c, c, $5, zero; fma.rn.bf16x2 d, d, $5, zero;
mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d;
}""")

# A multiplication copies a nibble twice, so that its sign lands on bit 15 and its size on bits 6 to
# 8. That bf16 is 2^126 too small.
FP4 = tl.constexpr("""{
.reg .b32 a, b, c, d, bias, zero;
mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000;
shr.u32 c, $4, 8;
and.b32 a, $4, 0x000F000F; and.b32 b, $4, 0x00F000F0;
and.b32 d, c, 0x00F000F0; and.b32 c, c, 0x000F000F;
mul.lo.u32 a, a, 0x1040; mul.lo.u32 b, b, 0x104; mul.lo.u32 c, c, 0x1040; mul.lo.u32 d, d, 0x104;
and.b32 a, a, 0x81C081C0; and.b32 b, b, 0x81C081C0;
and.b32 c, c, 0x81C081C0; and.b32 d, d, 0x81C081C0;
fma.rn.bf16x2 a, a, bias, zero; fma.rn.bf16x2 b, b, bias, zero;
fma.rn.bf16x2 c, c, bias, zero; fma.rn.bf16x2 d, d, bias, zero;
fma.rn.bf16x2 a, a, $5, zero; fma.rn.bf16x2 b, b, $5, zero;
fma.rn.bf16x2 c, c, $5, zero; fma.rn.bf16x2 d, d, $5, zero;
mov.b32 $0, a; mov.b32 $1, b; mov.b32 $2, c; mov.b32 $3, d;
}""")

# 128 + the low seven bits, less 128 or, for a negative byte, 256.
INT8 = tl.constexpr("""{
.reg .b32 a, b, c, d, minus;
mov.b32 minus, 0xBF80BF80; shr.u32 d, $2, 8;
lop3.b32 a, $2, 0x007F007F, 0x43004300, 0xEA; lop3.b32 b, $2, 0x00800080, 0x43004300, 0xEA;
lop3.b32 c, d, 0x007F007F, 0x43004300, 0xEA; lop3.b32 d, d, 0x00800080, 0x43004300, 0xEA;
fma.rn.bf16x2 $0, b, minus, a; fma.rn.bf16x2 $1, d, minus, c;
}""")

# E4M3's bits as a bf16 that is 2^120 too small. Its NaN, which no checkpoint may hold, gives 480.
FP8 = tl.constexpr("""{
.reg .b32 a, b, c, bias, zero;
mov.b32 bias, 0x7B807B80; mov.b32 zero, 0x80008000;
shl.b32 a, $2, 4; shl.b32 c, $2, 8; shr.u32 b, $2, 4;
and.b32 a, a, 0x07F007F0; and.b32 b, b, 0x07F007F0;
lop3.b32 a, c, 0x80008000, a, 0xEA; lop3.b32 b, $2, 0x80008000, b, 0xEA;
fma.rn.bf16x2 $0, a, bias, zero; fma.rn.bf16x2 $1, b, bias, zero;
}""")


@triton.jit
def bf16_full(like: tl.tensor, VALUE: tl.constexpr) -> tl.tensor:
    return tl.full(like.shape, VALUE, tl.float32).to(tl.bfloat16)


@triton.jit
def _plain_plane(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, J: tl.constexpr, CODING: tl.constexpr
) -> tl.tensor:
    """The twin of the packed instructions, which the interpreter cannot run."""
    if CODING == "int8":
        values = (words >> 8 * J).to(tl.int8).to(tl.float32)
    elif CODING == "fp8":
        codes = (words >> 8 * J) & 0xFF
        values = decode(codes, CODING)
        values = tl.where(values == values, values, tl.where(codes < 0x80, 480.0, -480.0))
    else:
        values = decode((words >> 4 * J) & 0xF, CODING)
    if offset is not None:
        values += offset.to(tl.float32)
    if scale is not None:
        values *= scale.to(tl.float32)
    return values.to(tl.bfloat16)


@triton.jit
def decode_words(
    words: tl.tensor, scale: tl.tensor, offset: tl.tensor, CODING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """``(code + offset) * scale``, rounded once. Those two are bf16 for each word, or None."""
    if _INTERPRETED:
        COUNT: tl.constexpr = 4 if CODING == "int4" or CODING == "fp4" else 2
        planes: Any = [_plain_plane(words, scale, offset, j, CODING) for j in range(COUNT)]
    elif CODING == "int4":
        factor, shift = bf16_full(words, 1.0) if scale is None else scale, bf16_full(words, -136.0)
        shift = shift if offset is None else shift + offset
        planes = tl.inline_asm_elementwise(
            INT4, "=r,=r,=r,=r,r,r,r", [words, factor, shift], (tl.bfloat16,) * 4, True, pack=2
        )
    elif CODING == "fp4":
        factor = bf16_full(words, 1.0) if scale is None else scale
        planes = tl.inline_asm_elementwise(
            FP4, "=r,=r,=r,=r,r,r", [words, factor], (tl.bfloat16,) * 4, True, pack=2
        )
    else:
        low, high = tl.inline_asm_elementwise(
            INT8 if CODING == "int8" else FP8, "=r,=r,r", [words], (tl.bfloat16,) * 2, True, pack=2
        )
        planes = (low, high) if scale is None else (low * scale, high * scale)
    return planes
