"""The matmul of two quantized tensors, with or without batches."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS, check, check_dtype, check_tensor
from qmoe.formats import FP8_BLOCK
from qmoe.functional import ascend
from qmoe.npu._common import batch_of, check_integers, is_any, renaming
from qmoe.npu._dtypes import dtype_named
from qmoe.npu._floats import FP4
from qmoe.npu._operands import BYTE_FLOATS, INT4, Operand, is_mx, operand, outputs, width
from qmoe.npu._product import OUTPUTS, is_a8w4, multiply


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | int | None = None,
    x1_dtype: torch.dtype | int | None = None,
    x2_dtype: torch.dtype | int | None = None,
    pertoken_scale_dtype: torch.dtype | int | None = None,
    scale_dtype: torch.dtype | int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """``x1 @ x2 * scale * pertoken_scale + bias``, for codes ``[..., M, K]`` and ``[..., K, N]``.

    Args:
        scale: ``[1]`` or ``[N]``, floats or the words of `npu_trans_quant_param`;
            ``[K / group, N]``; one for each block of 128 by 128; or for MX
            ``[ceil(K / 64), N, 2]``.
        offset: ``[1]`` or ``[N]``, added last to an int8 result. For int4 times int4 it has the
            shape of a `scale` in groups, and is taken off `x2`. For int8 times int4 it is
            Ascend's correction, 8 times the sum of the scaled `x2` along K.
        pertoken_scale: ``[1]`` or ``[M]``; ``[M, ceil(K / 128)]``, or that for each 128 rows; or
            for MX ``[M, ceil(K / 64), 2]``.
        bias: ``[N]`` or ``[batch, 1, N]``. It is added before the scales if it is int32, or if the
            codes are 8-bit floats without MX scales.
        output_dtype: int8 by default. int32 gives the exact sums, without `scale`.
        x1_dtype, x2_dtype, pertoken_scale_dtype, scale_dtype: what bytes stand for.
        group_sizes: how many rows, outputs and channels share a scale. 0 tells it from the shapes.
        y_scale: ``[1, N]``, a further scale for an fp4 `x2` whose scales are floats.
    """
    check_tensor("x1", x1)
    check_tensor("x2", x2)
    check_tensor("scale", scale)
    optional = {
        "offset": offset,
        "pertoken_scale": pertoken_scale,
        "bias": bias,
        "y_scale": y_scale,
    }
    for name, tensor in optional.items():
        if tensor is not None:
            check_tensor(name, tensor)
            check(name, tensor, tensor.shape, (tensor.dtype,), x1.device)
    if not isinstance(group_sizes, list | tuple | None):
        raise TypeError(f"group_sizes: expected a list of three ints, got {group_sizes!r}")
    sizes = tuple(group_sizes or (0, 0, 0))
    for size in sizes:
        check_integers(group_sizes=size)
    if len(sizes) != 3 or min(sizes) < 0:
        raise ValueError(f"group_sizes: expected three sizes of 0 or more, got {group_sizes}")
    dtype = dtype_named("output_dtype", output_dtype, OUTPUTS) or torch.int8
    assert isinstance(dtype, torch.dtype)
    with renaming(
        x="x1",
        x_dtype="x1_dtype",
        x_scale="pertoken_scale",
        x_scale_dtype="pertoken_scale_dtype",
        weight="x2",
        weight_dtype="x2_dtype",
        weight_scale="scale",
        weight_scale_dtype="scale_dtype",
        weight_offset="offset",
        assist="offset",
        out_dtype="output_dtype",
    ):
        x = operand("x", x1, x1_dtype, pertoken_scale, pertoken_scale_dtype)
        weight = operand("weight", x2, x2_dtype, scale, scale_dtype)
        for name, side, dimensions in (("x", x, "M, K"), ("weight", weight, "K, N")):
            if side.element in FLOATS or side.data.ndim < 2:
                raise ValueError(
                    f"{name}: expected codes of shape [..., {dimensions}], "
                    f"got {side.data.dtype} {list(side.data.shape)}"
                )
        batch, m, n = batch_of(x1, x2), x1.shape[-2], outputs(weight, width(x))
        weight, assist, shift = _with_extras(x, weight, offset, y_scale, dtype)
        if dtype == torch.int32:
            weight = weight._replace(scale=None)

        # A batch is a grouped product with groups of one size, or one group if it shares x2.
        shared = x2.ndim == 2 and (bias is None or bias.ndim < 3)
        lead = () if shared else batch
        count, rows = math.prod(lead), math.prod(batch) * m

        def stacked(name: str, t: Tensor | None, dims: int) -> Tensor | None:
            return (
                t if t is None else _expanded(name, t, lead, dims).reshape(count, *t.shape[-dims:])
            )

        if bias is not None and not is_any(bias.shape, (n,), (1, n), (count, 1, n)):
            expected = f"[{n}] or [batch, 1, {n}]"
            raise ValueError(f"bias: expected shape {expected}, got {list(bias.shape)}")
        data = _expanded("x", x.data, batch, 2).reshape(rows, x1.shape[-1])
        codes, dims = stacked("weight", weight.data, 2), _own_dims(weight)
        assert codes is not None
        scales = stacked("weight_scale", weight.scale, dims)
        y = multiply(
            Operand(data, x.element, _scales_by_row(x, batch, sizes[0] or FP8_BLOCK)),
            Operand(codes, weight.element, scales, stacked("weight_offset", weight.offset, dims)),
            torch.arange(1, count + 1, device=x1.device) * (rows if shared else m),
            None if bias is None else bias.reshape(-1, n).expand(count, n),
            dtype,
            bias_first=x.element in BYTE_FLOATS and not is_mx(x),
            assist=stacked("assist", assist, 1),
            shift=stacked("offset", shift, 1),
            blocks=(sizes[1], sizes[2]),
        )
    return y.view(*batch, m, n)


def _with_extras(
    x: Operand, weight: Operand, offset: Tensor | None, y_scale: Tensor | None, dtype: torch.dtype
) -> tuple[Operand, Tensor | None, Tensor | None]:
    """The weight with what belongs to it, and `offset` as the `assist` or `shift` of `multiply`."""
    scale, n = weight.scale, outputs(weight, width(x))
    assert scale is not None
    if y_scale is not None:
        if weight.element not in FP4 or scale.dtype not in FLOATS or scale.shape[-1:] != (n,):
            raise ValueError("y_scale: not supported, except for an fp4 x2 with float scales")
        factors = ascend.unpack_scales(y_scale)[0] if y_scale.dtype == torch.int64 else y_scale
        ascend.per_output("y_scale", factors, n)
        weight = weight._replace(scale=scale.float() * factors.flatten())
    if offset is None:
        return weight, None, None
    check_dtype("offset", offset.dtype, FLOATS)
    if is_a8w4(x, weight):
        return weight, ascend.per_output("offset", offset, n), None
    if x.element == weight.element == INT4 and scale.ndim == 2:
        return weight._replace(offset=-offset), None, None
    if dtype != torch.int8:
        raise ValueError("offset: not supported with these codes, except for an int8 result")
    return weight, None, ascend.per_output("offset", offset, n)


def _own_dims(side: Operand) -> int:
    """How many dimensions its scales have, apart from the batch."""
    if side.scale is None or side.scale.ndim < 2:
        return 1
    return 3 if is_mx(side) and side.scale.ndim > 2 and side.scale.shape[-1] == 2 else 2


def _expanded(name: str, t: Tensor, batch: Sequence[int], dims: int) -> Tensor:
    """With `batch` before its last `dims` dimensions."""
    lead = t.shape[:-dims]
    fits = all(is_any(a, 1, b) for a, b in zip(lead[::-1], batch[::-1], strict=False))
    if t.ndim < dims or len(lead) > len(batch) or not fits:
        raise ValueError(
            f"{name}: expected a shape for a batch of {list(batch)}, got {list(t.shape)}"
        )
    return t.expand(*batch, *t.shape[-dims:])


def _scales_by_row(x: Operand, batch: Sequence[int], block: int) -> Tensor | None:
    """Its scales with one first dimension for all rows of the batch."""
    if (table := x.scale) is None:
        return None
    rows, m, given = x.data.shape[:-1], x.data.shape[-2], list(table.shape)
    if not is_mx(x) and is_any(table.shape, rows, (math.prod(rows),)):
        table = table.reshape(*rows, 1)
    elif table.ndim == 1 and not is_mx(x):
        table = table[:, None].expand(m if len(table) == 1 else -1, 1)
    elif table.ndim > 1 and not is_mx(x) and table.shape[-2] == (m + block - 1) // block:
        table = table.repeat_interleave(block, -2)[..., :m, :]
    dims = _own_dims(x._replace(scale=table))
    if table.ndim < 2 or table.shape[-dims] != m:
        raise ValueError(f"x_scale: expected scales for {m} rows, got shape {given}")
    return _expanded("x_scale", table, batch, dims).flatten(0, len(batch))
