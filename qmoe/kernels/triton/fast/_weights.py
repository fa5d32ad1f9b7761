"""Which weights the fast kernels take, and how they read them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe.formats import FP8_BLOCK, QuantWeight, Weight, codes_of, in_features
from qmoe.kernels._arguments import SPAN, general_only, int8_scaling, sums_exactly
from qmoe.kernels.triton._inputs import Encoding, rounding_of
from qmoe.kernels.triton._launch import (
    CHANNELS_A_SPAN,
    Constants,
    as_bytes,
    dense,
    depth_of,
    generation,
)
from qmoe.kernels.triton._numbers import decode
from qmoe.kernels.triton.fast._planes import bf16_full, decode_words

_LEAST_DEPTH = 128  # one step of the loop
_ALIGNMENT = 32  # channels, so that every row and plane starts on 16 bytes


class Matrices(NamedTuple):
    """One matrix or a stack, and its bias. Each is a tensor here, and a pointer in a kernel."""

    codes: Any
    scale: Tensor | None
    offset: Tensor | None
    row_scale: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Form(Constants):
    """What a kernel is compiled for. It has no size in it, so a small input can check it.

    Attributes:
        group: channels that share a scale; 0 for a whole row.
        planes, operand, rounding, rest: as in the `Encoding` of its activations.
    """

    coding: str
    scale_coding: str
    group: int
    planes: int
    operand: str
    rounding: str
    rest: int

    @functools.cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.planes, self.operand, self.rounding, self.rest)


def form_of(x: Tensor, weight: Weight, decoded: bool = False) -> Form | None:
    """None if the general kernel must take it.

    Args:
        decoded: the product must be in bf16, even where the activations could meet the codes.
    """
    codes, k = codes_of(weight), in_features(weight)
    plain = codes.is_contiguous() and codes.storage_offset() % 16 == 0
    if x.dtype != torch.bfloat16 or not plain or k < _LEAST_DEPTH or k % _ALIGNMENT:
        return None
    if general_only.get():
        return None
    if not isinstance(weight, QuantWeight):
        floats = Form("float", "float", 0, 1, "bf16", "none", k % SPAN)
        return floats if codes.dtype == torch.bfloat16 else None

    coding, rounding = weight.scheme.coding, rounding_of(weight)
    group = 0 if weight.scale.shape[-1] == 1 else weight.scheme.group_size
    planes, operand = 16 // coding.bits, "bf16"
    # A zero point must add to a code without rounding.
    whole = weight.offset is None or (coding.bits == 4 and weight.offset.dtype == torch.int8)
    known = coding.element != "hif8" and not coding.levels and codes.dtype == coding.storage
    if not known or group % planes or not whole:
        return None
    if not decoded:
        if int8_scaling(weight) == "token" and sums_exactly(weight):
            planes, operand = 1, "int8"
        elif rounding == "fp8" and group % FP8_BLOCK == 0 and generation(x.device) >= 9:
            planes, operand = 1, "fp8"
    return Form(coding.element, coding.scale_element, group, planes, operand, rounding, k % SPAN)


def matrices_of(weight: Weight, bias: Tensor | None = None) -> Matrices:
    if not isinstance(weight, QuantWeight):
        return Matrices(weight, None, None, None, dense(bias))
    tables = as_bytes(weight.scale), weight.offset, weight.row_scale, bias
    return Matrices(as_bytes(weight.codes), *map(dense, tables))


@triton.constexpr_function
def _run(group: int, step: int) -> int:
    """The longest run of channels in a step that never straddles two groups."""
    return min(group & -group, step)


@triton.jit
def group_count(spans: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Spelled so that the compiler knows how a row of scales is aligned."""
    if W.group == 0:
        count = 1
    elif CHANNELS_A_SPAN % W.group == 0:
        count = spans * (CHANNELS_A_SPAN // W.group) + (W.rest + W.group - 1) // W.group
    else:
        count = (depth_of(spans, W) + W.group - 1) // W.group
    return count


@triton.jit
def _load_groups(
    table: tl.tensor,
    n: tl.tensor,
    trip: tl.tensor,
    spans: tl.tensor,
    W: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """``[rows, runs]`` of a table that has an entry for each group."""
    if W.group == 0:
        entries = tl.load(table + n)[:, None]
    else:
        RUN: tl.constexpr = _run(W.group, STEP)
        count = group_count(spans, W)
        g = (tl.arange(0, STEP // RUN)[None, :] + trip * (STEP // RUN)) // (W.group // RUN)
        if CHANNELS_A_SPAN % STEP == 0 and W.rest % STEP == 0:
            entries = tl.load(table + n[:, None] * count + g)
        else:
            entries = tl.load(table + n[:, None] * count + g, g < count, other=0)
    return entries


@triton.jit
def _as_bf16(scale: tl.tensor, CODING: tl.constexpr) -> tl.tensor:
    if CODING == "e8m0":  # its least is a subnormal, and its NaN an infinity
        values = tl.maximum(scale.to(tl.uint16) << 7, 0x40).to(tl.uint16)
        values = values.to(tl.bfloat16, bitcast=True)
    elif CODING == "fp8":  # as `_planes.FP8` does it
        values = ((scale.to(tl.int8, bitcast=True).to(tl.int16) << 4) & -0x7810).to(tl.int16)
        values = values.to(tl.bfloat16, bitcast=True) * bf16_full(scale, 2.0**120)
    else:
        values = scale.to(tl.bfloat16)
    return values


@triton.jit
def _for_each_word(runs: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    """Triton does this repeating in registers."""
    ROWS: tl.constexpr = runs.shape[0]
    COUNT: tl.constexpr = runs.shape[1]
    repeated = tl.broadcast_to(runs[:, :, None], (ROWS, COUNT, WORDS // COUNT))
    return tl.reshape(repeated, (ROWS, WORDS))


@triton.jit
def row_scale(w: Matrices, n: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """What scales all of each row `n`, in fp32."""
    factor = tl.full(n.shape, 1.0, tl.float32)
    if W.group == 0 and w.scale is not None:
        factor = decode(tl.load(w.scale + n), W.scale_coding)
    if w.row_scale is not None:
        factor *= tl.load(w.row_scale + n)
    return factor


@triton.jit
def word_pointers(
    w: Matrices, n: tl.tensor, i: tl.tensor, k: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """To words `i` of rows `n`. Codes that are not decoded count as words."""
    words = w.codes
    if W.planes > 1:
        words = words.to(tl.pointer_type(tl.int16))
    elif W.operand == "fp8":
        words = words.to(tl.pointer_type(tl.float8e4nv))
    return words + n[:, None] * (k // W.planes) + i[None, :]


@triton.jit
def planes_of(
    words: tl.tensor,
    w: Matrices,
    n: tl.tensor,
    trip: tl.tensor,
    spans: tl.tensor,
    W: tl.constexpr,
    WHOLE: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    """A trip's `words` of rows `n` as the tensor cores take them.

    Args:
        WHOLE: apply `row_scale` too, which is otherwise left for the sums.
    """
    WORDS: tl.constexpr = words.shape[1]
    if W.planes == 1:
        planes = (words,)
    else:
        scale, offset = None, None
        if W.group > 0:
            scale = _load_groups(w.scale, n, trip, spans, W, WORDS * W.planes)
            scale = _as_bf16(scale, W.scale_coding)
        if WHOLE and (W.group == 0 or w.row_scale is not None):
            factor = row_scale(w, n, W)[:, None]
            scale = (factor if scale is None else factor * scale.to(tl.float32)).to(tl.bfloat16)
        if scale is not None:
            scale = _for_each_word(scale, WORDS)
        if w.offset is not None:
            offset = _load_groups(w.offset, n, trip, spans, W, WORDS * W.planes)
            offset = _for_each_word(offset.to(tl.bfloat16), WORDS)
        planes = decode_words(words, scale, offset, W.coding)
    return planes
