"""Dense and grouped linear maps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qmoe.formats import Weight, unpack_int4
from qmoe.kernels.triton import fast
from qmoe.kernels.triton._groups import find_tile
from qmoe.kernels.triton._inputs import Rows, encode, general_encoding
from qmoe.kernels.triton._launch import await_inputs, dense, launch
from qmoe.kernels.triton._numbers import activate, nan_where, nearest_int8
from qmoe.kernels.triton._product import exact_sums, product
from qmoe.kernels.triton._tiles import Tile, choose_tile
from qmoe.kernels.triton._weights import Form, Stack, describe


def is_single(x: Tensor, ends: Tensor | None) -> bool:
    """Whether it is one token through one matrix."""
    return ends is None and x.numel() == x.shape[-1]


def fast_form(
    out: Tensor, x: Tensor, weight: Weight, rounding: torch.dtype, single: bool
) -> fast.Form | None:
    """The fast kernels round scaled codes to bf16, which a wider result would show."""
    narrow = out.dtype == torch.bfloat16 or (isinstance(weight, Tensor) and out.is_floating_point())
    return fast.form_of(x, weight, single) if narrow and rounding == torch.float32 else None


def linear(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    ends: Tensor | None = None,
    x_scale: Tensor | None = None,
    rounding: torch.dtype = torch.float32,
    activation: str | None = None,
) -> None:
    single = is_single(x, ends)
    if chosen := fast_form(out, x, weight, rounding, single):
        projections = [fast.Projection(out, weight, bias)]
        if single:
            return fast.matvec(projections, x, chosen)
        return fast.matmul(projections, x, chosen, ends, activation)
    w, form = describe(weight)
    x = (unpack_int4(x, form.k) if x.dtype == torch.uint8 else x).reshape(-1, form.k).contiguous()
    if x_scale is not None:
        rows = Rows(x, x_scale.float().contiguous())
    else:
        rows = encode(x, general_encoding(weight))
    tile = choose_tile(rows, w, form, len(x), rounding=rounding)
    return multiply(out, rows, w, form, tile, ends, bias, activation)


def sliced_linear(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    ends: Tensor | None,
    rows: tuple[int, int],
    transposed: bool,
    rounding: torch.dtype,
) -> None:
    if transposed and rounding == torch.float32 and (chosen := fast.form_of(x, weight, True)):
        return fast.transposed_matmul(out, x, weight, chosen, ends, rows[0])
    (w, form), inputs = describe(weight), Rows(x.contiguous())
    tile = choose_tile(
        inputs, w, form, len(x), weight_rows=rows, transposed=transposed, rounding=rounding
    )
    return multiply(out, inputs, w, form, tile, ends)


def multiply(
    out: Tensor,
    x: Rows,
    w: Stack,
    form: Form,
    tile: Tile,
    ends: Tensor | None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> None:
    count = len(x.data)
    grid = tile.grid(count, None if ends is None else form.count)
    arguments = x, w, dense(bias), dense(ends), count
    launch(_linear, grid, out, *arguments, form, tile, activation, **tile.options)


@triton.jit(do_not_specialize=["count"])
def _linear(
    out: tl.tensor,
    x: Rows,
    w: Stack,
    bias: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    await_inputs()
    ACROSS: tl.constexpr = (T.width + T.outputs - 1) // T.outputs
    program = tl.program_id(0).to(tl.int64)
    g, first, stop, bad = find_tile(ends, count, program // ACROSS, W.count, T.rows)
    if first >= stop:
        return
    m = first + tl.arange(0, T.rows)
    n = program % ACROSS * T.outputs + tl.arange(0, T.outputs)
    if g < W.count:
        # What hangs over an edge repeats the last row, so that the loop needs no mask for it.
        inside = n if T.width % T.outputs == 0 else tl.minimum(n, T.width - 1)
        if out.dtype.element_ty == tl.int32:
            y = exact_sums(x, tl.minimum(m, stop - 1), w, bias, g, inside, W, T)
        else:
            y = activate(product(x, tl.minimum(m, stop - 1), w, bias, g, inside, W, T), ACTIVATION)
    elif out.dtype.element_ty == tl.int32:
        y = tl.zeros((T.outputs, T.rows), tl.int32)
    else:
        y = nan_where(bad, tl.zeros((T.outputs, T.rows), tl.float32))
    mask = (m < stop)[None, :] & (n < T.width)[:, None]
    result = nearest_int8(y, 127) if out.dtype.element_ty == tl.int8 else y
    tl.store(out + m[None, :] * T.width + n[:, None], result, mask)
