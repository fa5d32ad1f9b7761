"""SwiGLU with a float result, computed in fp32 and rounded once."""

import math

import torch
from torch import Tensor

from qmoe import functional
from qmoe._runtime.checks import FLOATS, check_dtype
from qmoe._runtime.devices import on_gpu
from qmoe.functional import SwiGLUClamp, check_groups, swiglu_fused
from qmoe.npu._common import axis_of, check_reals, ends_of, renaming


def _as_rows(name: str, x: Tensor, dim: int) -> tuple[Tensor, list[int]]:
    """`x` with the dimensions from `dim` on as one, and the shape of the result."""
    dim = axis_of("dim", dim, name, x)
    check_dtype(name, x.dtype, FLOATS)
    shape = list(x.shape)
    if shape[dim] % 2 or 0 in shape[dim:]:
        raise ValueError(
            f"{name}: expected an even size along dim {dim}, and no size of 0 from there on, "
            f"got {shape}"
        )
    shape[dim] //= 2
    return x.flatten(dim), shape


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """``silu(a) * b``, where `a` and `b` are the first and second halves of `input` along `dim`."""
    x, shape = _as_rows("input", input, dim)
    if on_gpu(x.device):
        first, second = x.chunk(2, -1)
        return functional.gate(second, first, "silu").view(shape)
    return swiglu_fused(x, gate="first", bits=8 * x.element_size()).view(shape)


def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """``a * sigmoid(alpha * a) * (b + bias)``, with `a` capped at `limit` and `b` at ``±limit``.

    Args:
        group_index: counts. Rows after their sum give zeros.
        dim: a row is made of this dimension and all that follow it.
        interleaved: `a` is a row's even elements and `b` its odd ones, or else they are its halves.
    """
    rows, shape = _as_rows("x", x, dim)
    check_reals(alpha=alpha, limit=limit, bias=bias)
    if not limit > 0:
        raise ValueError(f"limit: expected a positive number, got {limit}")
    ends = None if group_index is None else ends_of("group_index", group_index, 1, rows)
    with renaming(group_list="group_index"):
        check_groups(ends, x.device)
        y = swiglu_fused(
            rows,
            group_list=None if on_gpu(x.device) else ends,  # only to have its values checked
            gate="even" if interleaved else "first",
            bits=8 * x.element_size(),
            clamp=SwiGLUClamp(limit, alpha, bias),
        )
    if ends is not None:
        numbers = torch.arange(math.prod(y.shape[:-1]), device=y.device)
        y = y.where(numbers.view(*y.shape[:-1], 1) < ends[-1], 0)
    return y.view(shape)
