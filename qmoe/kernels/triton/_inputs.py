"""Activations in the form that meets a weight on the tensor cores."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe._runtime.sizes import ceil_div
from qmoe.formats import BLOCK, FP8_BLOCK, QuantWeight, Weight
from qmoe.kernels._arguments import SPAN, int8_scaling
from qmoe.kernels.triton._launch import Constants, await_inputs, depth_of, launch, scratch
from qmoe.kernels.triton._numbers import nearest_e4m3, nearest_int8, scales_for, size_bits

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
_RUNS = {"block": BLOCK, "fp8": FP8_BLOCK}
_CHANNELS_AT_ONCE = 2048


class Rows(NamedTuple):
    """``data * scale``: floats, or codes. Each is a tensor here, and a pointer in a kernel."""

    data: Any
    scale: Any = None


@dataclass(frozen=True)
class Encoding(Constants):
    """How a matmul wants its activations.

    Attributes:
        planes: a row is stored as this many runs, of which run `j` has channels ``planes * i + j``.
        operand: their type. "int8" and "fp8" are codes; floats hold codes times their scale.
        rounding: to int8 by "block" or by "token", to "fp8", or "none".
        rest: a row's length, modulo `SPAN`.
    """

    planes: int
    operand: str
    rounding: str
    rest: int

    @property
    def is_plain(self) -> bool:
        return self.planes == 1 and self.rounding == "none"


def rounding_of(weight: Weight) -> str:
    fp8 = isinstance(weight, QuantWeight) and weight.scheme.activations == "fp8"
    return "fp8" if fp8 else int8_scaling(weight) or "none"


def block_of(x: Rows) -> int:
    """How many channels of int8 codes share a scale; 0 for a whole row."""
    return 0 if x.scale is None or x.scale.ndim == 1 else BLOCK


def empty_rows(like: Tensor, count: int, k: int, encoding: Encoding) -> Rows:
    data = scratch(like, (count, k), _DTYPES[encoding.operand])
    if data.element_size() > 1:
        return Rows(data)
    run = _RUNS.get(encoding.rounding)
    return Rows(data, scratch(like, (count, ceil_div(k, run)) if run else (count,), torch.float32))


def encode(x: Tensor, encoding: Encoding) -> Rows:
    """Floats ``[..., K]`` as ``[M, K]``."""
    x = x.reshape(-1, k := x.shape[-1]).contiguous()
    if encoding.is_plain:
        return Rows(x)
    out, grid = empty_rows(x, len(x), k, encoding), (len(x), ceil_div(k, _CHANNELS_AT_ONCE))
    launch(_encode, grid, x, out, k // SPAN, encoding, _CHANNELS_AT_ONCE)
    return out


def general_encoding(weight: Weight) -> Encoding:
    """That of the general kernel, which scales the sums of int8 codes by whole blocks.

    So nvfp4's smaller groups meet floats, as do fp8 activations, for which it has no product.
    """
    coded = isinstance(weight, QuantWeight) and weight.scheme.group_size % BLOCK == 0
    operand = "int8" if coded and int8_scaling(weight) else "fp32"
    return Encoding(1, operand, rounding_of(weight), weight.shape[-1] % SPAN)


@triton.constexpr_function
def _run(rounding: str, channels: int) -> int:
    return _RUNS[rounding] if rounding in _RUNS else channels  # noqa: SIM401 (Triton refuses .get)


@triton.jit
def row_peak(x: tl.tensor, k: tl.tensor, E: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The `size_bits` of the largest in the row at `x`, if it is rounded as a whole."""
    largest = tl.zeros((STEP,), tl.int32)
    if E.rounding == "token":
        for start in range(0, k, STEP):
            i = start + tl.arange(0, STEP)
            values = tl.load(x + i, i < k, other=0).to(tl.float32)
            largest = tl.maximum(largest, size_bits(values))
    return tl.max(largest)


@triton.jit
def _quantized(values: tl.tensor, peak: tl.tensor, E: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """``[rows, channels]`` -> codes ``[rows, runs, channels of a run]``, and ``[rows, runs]``."""
    RUN: tl.constexpr = _run(E.rounding, values.shape[1])
    runs = tl.reshape(values, (values.shape[0], values.shape[1] // RUN, RUN))
    largest = (
        tl.full((1, 1), 0, tl.int32) + peak if E.rounding == "token" else tl.max(size_bits(runs), 2)
    )
    multiplier, scale = scales_for(largest, 448 if E.rounding == "fp8" else 127)
    runs *= multiplier[:, :, None]
    return nearest_e4m3(runs) if E.rounding == "fp8" else nearest_int8(runs, 127), scale


@triton.jit
def rounded(values: tl.tensor, peak: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """What is left of fp32 ``[rows, channels]`` after quantizing them. `peak` is `row_peak`."""
    if E.rounding != "none":
        codes, scale = _quantized(values, peak, E)
        values = tl.reshape(codes.to(tl.float32) * scale[:, :, None], values.shape)
    return values


@triton.jit
def store_rows(
    out: Rows,
    row: tl.tensor,
    real: tl.tensor,
    start: tl.tensor,
    values: tl.tensor,
    peak: tl.tensor,
    k: tl.tensor,
    E: tl.constexpr,
) -> None:
    """Encode fp32 `values`, which are the channels from `start` on of the `real` rows."""
    ROWS: tl.constexpr = values.shape[0]
    CHANNELS: tl.constexpr = values.shape[1]
    row, real, channel = row[:, None], real[:, None], start + tl.arange(0, CHANNELS)[None, :]
    values = tl.where(channel < k, values, 0.0)
    if out.scale is None:
        values = rounded(values, peak, E)
    else:
        codes, scale = _quantized(values, peak, E)
        values = tl.reshape(codes, (ROWS, CHANNELS))
        if E.rounding == "token":
            tl.store(out.scale + row, scale, real & (start == 0))
        else:
            RUN: tl.constexpr = codes.shape[2]
            run, runs = tl.arange(0, CHANNELS // RUN)[None, :] + start // RUN, tl.cdiv(k, RUN)
            tl.store(out.scale + row * runs + run, scale, real & (run < runs))
    values = values.to(out.data.dtype.element_ty)
    if E.planes == 1:
        tl.store(out.data + row * k + channel, values, real & (channel < k))
    else:
        WORDS: tl.constexpr = CHANNELS // E.planes
        planes = tl.permute(tl.reshape(values, (ROWS, WORDS, E.planes)), (0, 2, 1))
        word, plane = (tl.arange(0, WORDS) + start // E.planes)[None, None, :], k // E.planes
        at = row[:, :, None] * k + tl.arange(0, E.planes)[None, :, None] * plane + word
        tl.store(out.data + at, planes, real[:, :, None] & (word < plane))


@triton.jit(do_not_specialize=["spans"])
def _encode(x: tl.tensor, out: Rows, spans: tl.tensor, E: tl.constexpr, STEP: tl.constexpr) -> None:
    await_inputs()
    k, start = depth_of(spans, E), tl.program_id(1) * STEP
    row, i = tl.program_id(0).to(tl.int64), start + tl.arange(0, STEP)[None, :]
    values = tl.load(x + row * k + i, i < k, other=0).to(tl.float32)
    row, peak = row + tl.arange(0, 1), row_peak(x + row * k, k, E, STEP)
    store_rows(out, row, row >= 0, start, values, peak, k, E)
