"""Ascend's codes and scales, as what qmoe's matmuls read."""

from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_tensor
from qmoe.formats import (
    BLOCK,
    FP8_BLOCK,
    QuantWeight,
    Scheme,
    Weight,
    unpack_int4,
    words_to_bytes,
)
from qmoe.npu._common import is_any
from qmoe.npu._dtypes import DType, dtype_named, hifloat8
from qmoe.npu._floats import E1M2, E2M1, FP4, FP8, decode

INT4 = torch.quint4x2
BYTE_FLOATS = (*FP8, hifloat8)
_BYTE_CODES = (torch.int8, *BYTE_FLOATS)  # which may have a scale for each square block
_BYTES = (torch.uint8, torch.int8)
# What a value can be, and the dtypes of the tensors that hold it.
_STORAGE: dict[DType, tuple[torch.dtype, ...]] = {
    **{dtype: (dtype,) for dtype in (*FLOATS, torch.int8)},
    INT4: (torch.int32,),
    torch.float8_e4m3fn: (torch.float8_e4m3fn,),
    torch.float8_e5m2: (torch.float8_e5m2,),
    hifloat8: _BYTES,
    E2M1: (E2M1, *_BYTES, torch.float32),
    E1M2: _BYTES,
}
_PRESETS = {torch.int8: "w8a16", INT4: "w4a16", torch.float8_e4m3fn: "fp8", hifloat8: "hif8"}


class Operand(NamedTuple):
    """One side of a product.

    Attributes:
        element: what one value is. Those of 4 bits are packed in `data`.
        scale: floats, packed int64 words, or uint8 exponents for MX.
    """

    data: Tensor
    element: DType
    scale: Tensor | None = None
    offset: Tensor | None = None


def operand(
    side: str,
    data: Tensor,
    dtype: DType | None = None,
    scale: Tensor | None = None,
    scale_dtype: DType | None = None,
    offset: Tensor | None = None,
) -> Operand:
    """Read the dtype arguments of "x" or "weight", which is what errors call it."""
    check_tensor(side, data)
    element = dtype_named(f"{side}_dtype", dtype, (*_STORAGE, torch.int32)) or data.dtype
    if element == torch.int32:
        element = INT4
    elif element == torch.float32 and side == "weight" and scale is not None:
        element = E2M1
    if element not in _STORAGE:
        raise ValueError(f"{side}: {data.dtype} is not supported, unless its dtype is named")
    check_dtype(side, data.dtype, _STORAGE[element])
    if element in (*FP4, hifloat8):
        data = data.view(torch.int32 if data.dtype == torch.float32 else torch.uint8)

    exponents = torch.float8_e8m0fnu
    named = dtype_named(f"{side}_scale_dtype", scale_dtype, (exponents, *FLOATS, torch.int64))
    if scale is not None:
        check_tensor(f"{side}_scale", scale)
        stored = [*FLOATS, torch.int64, torch.uint64, torch.uint8, exponents]
        if isinstance(named, torch.dtype):
            stored = [exponents, *_BYTES] if named == exponents else [named]
        check(f"{side}_scale", scale, scale.shape, stored, data.device)
        if scale.dtype not in FLOATS:
            scale = scale.view(torch.uint8 if scale.element_size() == 1 else torch.int64)
    return Operand(data, element, scale, offset)


def is_mx(side: Operand) -> bool:
    return side.scale is not None and side.scale.dtype == torch.uint8


def _packed(side: Operand) -> int:
    """How many values an entry holds."""
    return 2 * side.data.element_size() if side.element in (INT4, *FP4) else 1


def width(x: Operand) -> int:
    """K, from activations that are packed along it."""
    return x.data.shape[-1] * _packed(x)


def outputs(weight: Operand, k: int) -> int:
    """N, from a ``[..., K, N]`` weight that may be packed along either."""
    rows, columns = weight.data.shape[-2:]
    if rows != k and rows * _packed(weight) != k:
        raise ValueError(
            f"weight: expected shape [..., {k}, N] to match x, got {list(weight.data.shape)}"
        )
    return columns * _packed(weight) if rows == k else columns


def decoded(data: Tensor, element: DType) -> Tensor:
    """Codes as fp32. Those of 4 bits are packed along the last dimension."""
    if element != INT4:
        return decode(data, element)
    return unpack_int4(words_to_bytes(data, signed=True), 8 * data.shape[-1]).float()


def _runs(size: int, run: int) -> int:
    return (size + run - 1) // run


def _spread(table: Tensor, run: int, size: int, dim: int) -> Tensor:
    """An entry for each of `size` places along `dim`, or one for all."""
    if is_any(table.shape[dim], 1, size):
        return table
    return table.repeat_interleave(run, dim).narrow(dim, 0, size)


def _exponents(name: str, table: Tensor, k: int) -> Tensor:
    """MX scales ``[..., ceil(K / 32)]``, without the one that Ascend adds to make pairs."""
    count = _runs(k, BLOCK)
    if not is_any(table.shape[-1], count, count + count % 2):
        raise ValueError(f"{name}: expected {count} MX scales along K = {k}, got {table.shape[-1]}")
    return table[..., :count]


def _as_floats(exponents: Tensor) -> Tensor:
    """`decode_e8m0` by torch's cast, which is quick enough for all of a weight's scales."""
    return exponents.view(torch.float8_e8m0fnu).float()


def row_scales(x: Operand, run: int = 0) -> Tensor | None:
    """The scales of ``[M, K]`` codes, as floats of shape ``[M]`` or ``[M, K]``.

    Args:
        run: how many channels share a scale, if it is known.
    """
    if (table := x.scale) is None:
        return None
    m, k, shape = x.data.shape[0], width(x), list(table.shape)
    if is_mx(x):
        table = table.flatten(1) if table.ndim == 3 and shape[2] == 2 else table
        if table.ndim != 2 or shape[0] != m:
            raise ValueError(f"x_scale: expected shape [{m}, ceil(K / 64), 2], got {shape}")
        if run not in (0, BLOCK):
            raise ValueError(f"group_sizes: MX groups of {run} are not supported")
        return _spread(_as_floats(_exponents("x_scale", table, k)), BLOCK, k, 1).squeeze(1)
    check_dtype("x_scale", table.dtype, FLOATS)
    if table.shape == (m,):
        return table
    if is_any(table.shape, (m, 1), (1,)):
        return table.flatten().expand(m)
    run = run or FP8_BLOCK
    if table.shape != (m, _runs(k, run)) or x.element not in _BYTE_CODES:
        raise ValueError(f"x_scale: expected shape [{m}] or [{m}, ceil(K / {run})], got {shape}")
    return _spread(table, run, k, 1)


def weight_scales(
    weight: Operand, k: int, blocks: tuple[int, int]
) -> tuple[Tensor, Tensor | None, int]:
    """Scales and offsets as ``[G, N, groups]``, and the size of a group along K, or 0."""
    table, offset, groups, n = weight.scale, weight.offset, weight.data.shape[0], outputs(weight, k)
    assert table is not None
    wrong = "weight_scale: expected shape {} for each of {} matrices, got {} in all"
    if offset is not None and weight.element not in (torch.int8, INT4):
        raise ValueError("weight_offset: not supported, except with int8 and int4 weights")
    check("weight_offset", offset, table.shape, FLOATS, table.device)
    if is_mx(weight):
        paired = table.ndim == 4 and table.shape[3] == 2
        if offset is not None or table.ndim != 3 + paired or table.shape[:3:2] != (groups, n):
            raise ValueError(wrong.format(f"[ceil(K / 64), {n}, 2]", groups, list(table.shape)))
        if blocks[1] not in (0, BLOCK):
            raise ValueError(f"group_sizes: MX groups of {blocks[1]} are not supported")
        return _exponents("weight_scale", table.transpose(1, 2).flatten(2), k), None, BLOCK

    runs, columns = (1, 1, *table.shape[1:])[-2:]
    if columns == n or runs == columns == 1:
        across, down = 1, k if runs <= 1 else blocks[1] or max(k // runs, 1)
        fits = runs == _runs(k, down) and (blocks[1] or k % runs == 0)
    else:
        across, down = blocks[0] or FP8_BLOCK, blocks[1] or FP8_BLOCK
        # A checkpoint's [N, 1] has the shape of blocks too, if N is ceil(K / 128).
        fits = table.ndim == 3 and weight.element in _BYTE_CODES and (blocks[1] or runs != n)
        fits = fits and (runs, columns) == (_runs(k, down), _runs(n, across))
    if not (fits and 1 <= table.ndim <= 3 and table.shape[0] == groups):
        raise ValueError(wrong.format(f"[{n}] or [{k} / group, {n}]", groups, list(table.shape)))

    def laid_out(t: Tensor) -> Tensor:
        if columns == n:
            return t.mT if t.ndim == 3 else t.reshape(groups, n, 1)
        return _spread(t.reshape(groups, runs, columns).mT, across, n, 1).expand(groups, n, runs)

    if table.dtype == torch.int64:  # the low halves, in one pass, since idle experts have them too
        table = table.int().view(torch.float32)
    return laid_out(table), None if offset is None else laid_out(offset), down if runs > 1 else 0


def as_weight(weight: Operand, k: int, blocks: tuple[int, int] = (0, 0)) -> Weight:
    """``[G, K, N]`` as ``[G, N, K]``. It is copied only if no kernel reads its codes.

    Args:
        blocks: the outputs and input channels that share a scale, if they are known.
    """
    data, element, n = weight.data, weight.element, outputs(weight, k)
    if weight.scale is None:
        if element not in FLOATS:
            raise ValueError("weight_scale: expected a tensor, since the weight is quantized")
        return data.mT
    if element in FLOATS:
        raise ValueError("weight_scale: expected None with a float weight")
    scale, offset, group = weight_scales(weight, k, blocks)
    along_n = data.shape[-2] == k

    if element == E2M1 and is_mx(weight) and (not along_n or n % 8 == 0):
        codes = data.contiguous().view(torch.int32) if along_n else data
        return QuantWeight(codes.mT, scale, None, Scheme.parse("mxfp4"), k)
    scale = _as_floats(scale) if is_mx(weight) else scale
    if element in _PRESETS:
        grouping = f"g{int(group)}" if group else "channel"
        scheme = Scheme.parse(f"{_PRESETS[element]}-{grouping}-fp32")
        return QuantWeight(data.mT, scale, offset, scheme, k)
    values = decoded(data, element).mT if along_n else decoded(data.mT, element)
    return values * _spread(scale, group, k, 2)
