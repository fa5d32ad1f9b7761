"""SwiGLU, alone and with quantization of its result."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from qmoe._runtime.checks import FLOATS, check, check_choice, check_rows
from qmoe._runtime.memory import new_result
from qmoe.formats import pack_int4
from qmoe.functional._checks import check_groups, group_slices
from qmoe.functional._op import define_op, detached
from qmoe.functional._quantize import quantize_rows
from qmoe.kernels import ops

GATES = ("first", "second", "even")


class SwiGLUClamp(NamedTuple):
    """The form that gpt-oss uses: ``u * sigmoid(alpha * u) * (v + bias)``.

    Here `u` is the gate, capped at `limit`, and `v` the other operand, clipped to ``±limit``.
    """

    limit: float = 7.0
    alpha: float = 1.702
    bias: float = 1.0


NO_CLAMP = SwiGLUClamp(math.inf, 1.0, 0.0)


def swiglu(x: Tensor, *, gate: str = "first", clamp: SwiGLUClamp | None = None) -> Tensor:
    """``silu(gate) * up``: ``[..., 2I]`` -> ``[..., I]``.

    Args:
        gate: which columns hold it: the "first" half, the "second" half, or the "even" ones.
    """
    check_form(gate, clamp)
    _check_even(check_rows("x", x))
    u, v = (x[..., 0::2], x[..., 1::2]) if gate == "even" else x.chunk(2, dim=-1)
    if gate == "second":
        u, v = v, u
    if clamp is None:
        return silu(u) * v
    limit, alpha, bias = clamp
    u = u.clamp(max=limit)
    return u * torch.sigmoid(alpha * u) * (v.clamp(-limit, limit) + bias)


def swiglu_quant(
    x: Tensor,
    group_list: Tensor | None = None,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    dynamic: bool = True,
    bits: int = 8,
    gate: str = "first",
    clamp: SwiGLUClamp | None = None,
    weight_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantize ``t = swiglu(x) * smooth_scales[g]``, where `g` is the row's group.

    Dynamic quantization is that of `quantize_activations`, per token. Static quantization gives
    ``clamp(round(t + offsets[g]))`` and a scale of 1. Either way a row that holds NaN or infinity
    gets zero codes and a NaN scale.

    Args:
        x: ``[..., 2I]``. Leading dimensions count as rows. An int32 `x` is a matmul's raw sums,
            and first becomes ``x * weight_scale[g] * x_scale[m]``.
        group_list: ``[G]``, where each group ends; None means one group. Rows after the last
            group are quantized without smoothing or offset; as int32 they count as zeros.
        smooth_scales: ``[G, I]``.
        offsets: ``[G, I]``, for static quantization only.
        bits: 8, or 4 for codes up to 7 in the bytes of `pack_int4`.
        gate, clamp: as for `swiglu`.
        weight_scale, x_scale: ``[G, 2I]`` and ``[...]``, for an int32 `x`.
        bias: ``[G, 2I]``, for an int32 `x`. int32 is added before the scales, a float after them.

    Returns:
        int8 codes ``[..., I]`` or uint8 ``[..., ceil(I / 2)]``, and fp32 dequant scales ``[...]``.
    """
    check_form(gate, clamp)
    return quantize_fused(
        x,
        smooth_scales,
        offsets,
        group_list,
        weight_scale,
        bias,
        x_scale,
        gate=gate,
        scaling="dynamic" if dynamic else "static",
        bits=bits,
        clamp=clamp,
    )


def quantize_fused(
    x: Tensor,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_list: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    *,
    gate: str,
    scaling: str,
    bits: int,
    clamp: SwiGLUClamp | None = None,
) -> tuple[Tensor, Tensor]:
    """The op itself, which also knows a gate of "none" and Ascend's two other scalings."""
    tensors = x, smooth_scales, offsets, group_list, weight_scale, bias, x_scale
    return _op(detached(_Arguments(*tensors, gate, scaling, bits, clamp or NO_CLAMP)))


def swiglu_fused(
    x: Tensor,
    smooth_scales: Tensor | None = None,
    offsets: Tensor | None = None,
    group_list: Tensor | None = None,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    *,
    gate: str,
    scaling: str = "static",
    bits: int,
    clamp: SwiGLUClamp | None = None,
) -> Tensor:
    """The floats that `quantize_fused` would quantize: fp32 for 32 `bits`, or else like `x`."""
    tensors = x, smooth_scales, offsets, group_list, weight_scale, bias, x_scale
    return _float_op(_Arguments(*tensors, gate, scaling, bits, clamp or NO_CLAMP))


def gate_first(stack: Tensor) -> Tensor:
    """``[E, 2I, ...]`` whose gate and up rows alternate, with all the gate's rows first."""
    return stack.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()


def check_form(gate: str, clamp: SwiGLUClamp | None) -> None:
    check_choice("gate", gate, GATES)
    if clamp is not None and not (isinstance(clamp, SwiGLUClamp) and clamp.limit > 0):
        raise ValueError(f"clamp: expected a SwiGLUClamp with a positive limit, got {clamp!r}")


def _check_even(shape: torch.Size) -> None:
    if shape[-1] % 2:
        raise ValueError(f"x: expected shape [..., 2I], gate and up, got {list(shape)}")


class _Arguments(NamedTuple):
    x: Tensor
    smooth_scales: Tensor | None
    offsets: Tensor | None
    group_list: Tensor | None
    weight_scale: Tensor | None
    bias: Tensor | None
    x_scale: Tensor | None
    gate: str
    scaling: str
    bits: int
    clamp: SwiGLUClamp


def _check(a: _Arguments) -> tuple[list[int], int]:
    """The leading dimensions and the width of the result."""
    *rows, both = shape = check_rows("x", a.x, (*FLOATS, torch.int32))
    if a.gate != "none":
        _check_even(shape)
    inner, device = both if a.gate == "none" else both // 2, a.x.device
    groups = check_groups(a.group_list, device)
    widths = {"smooth_scales": inner, "offsets": inner, "weight_scale": both, "bias": both}
    for name, width in widths.items():
        if (tensor := getattr(a, name)) is not None and tensor.ndim == 2 and len(tensor) != groups:
            raise ValueError(
                f"group_list: expected shape [{len(tensor)}], an entry for each row of {name}, "
                f"got {None if a.group_list is None else list(a.group_list.shape)}"
            )
        dtypes = (*FLOATS, torch.int32) if name == "bias" else FLOATS
        check(name, tensor, (groups, width), dtypes, device)
    check("x_scale", a.x_scale, tuple(rows), FLOATS, device)
    if a.x.dtype == torch.int32 and a.weight_scale is None:
        raise ValueError("weight_scale: expected a tensor, since x is int32")
    for name in ("weight_scale", "x_scale", "bias"):
        if a.x.dtype != torch.int32 and getattr(a, name) is not None:
            raise ValueError(f"{name}: expected only with an int32 x, got one of {a.x.dtype}")
    if a.scaling.startswith("dynamic") and a.offsets is not None:
        raise ValueError("offsets: expected None, since dynamic quantization is symmetric")
    return rows, inner


def _float_outputs(a: _Arguments) -> Tensor:
    rows, inner = _check(a)
    return new_result(a.x, (*rows, inner), torch.float32 if a.bits == 32 else a.x.dtype)


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor]:
    rows, inner = _check(a)
    check_choice("bits", a.bits, (8, 4))
    width, dtype = (inner, torch.int8) if a.bits == 8 else ((inner + 1) // 2, torch.uint8)
    return new_result(a.x, (*rows, width), dtype), a.x.new_empty(rows, dtype=torch.float32)


def _dequantize(a: _Arguments, sums: Tensor, runs: list[slice]) -> Tensor:
    assert a.weight_scale is not None
    x = torch.zeros_like(sums, dtype=torch.float32)
    for g, run in enumerate(runs):
        early = a.bias[g] if a.bias is not None and a.bias.dtype == torch.int32 else 0
        x[run] = (sums[run].long() + early).float() * a.weight_scale[g]
        if a.x_scale is not None:
            x[run] *= a.x_scale.reshape(-1, 1)[run]
        if a.bias is not None and a.bias.is_floating_point():
            x[run] += a.bias[g]
    return x


def _float_definition(a: _Arguments) -> Tensor:
    t = a.x.reshape(-1, a.x.shape[-1])
    runs = group_slices(a.group_list, len(t))
    t = _dequantize(a, t, runs) if t.dtype == torch.int32 else t.to(torch.float32, copy=True)
    if a.gate != "none":
        t = swiglu(t, gate=a.gate, clamp=None if a.clamp == NO_CLAMP else a.clamp)
    for g, run in enumerate(runs):
        if a.smooth_scales is not None:
            (t[run].div_ if a.scaling == "static_divisor" else t[run].mul_)(a.smooth_scales[g])
        if a.offsets is not None:
            t[run] += a.offsets[g]
    return t.reshape(*a.x.shape[:-1], t.shape[1])


def _definition(a: _Arguments) -> tuple[Tensor, Tensor]:
    t = _float_definition(a)
    largest = 2 ** (a.bits - 1) - 1
    if a.scaling.startswith("dynamic"):
        codes, scale = quantize_rows(t, largest, invert=a.scaling == "dynamic_multiplier")
    else:
        finite = t.isfinite().all(-1)
        codes = torch.where(finite[..., None], t.round().clamp(-largest - 1, largest), 0)
        scale = torch.where(finite, 1.0, torch.nan)
    return pack_int4(codes.to(torch.int8)) if a.bits == 4 else codes, scale


def _kernel(out: tuple[Tensor, Tensor | None], a: _Arguments) -> None:
    tensors = a.smooth_scales, a.offsets, a.group_list, a.weight_scale, a.bias, a.x_scale
    ops.quantize(out, a.x, *tensors, a.gate, a.scaling, a.clamp)


_op = define_op(
    "swiglu_quant",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    differentiable=False,
)
_float_op = define_op(
    "swiglu",
    _Arguments,
    outputs=_float_outputs,
    definition=_float_definition,
    kernel=lambda out, a: _kernel((out, None), a),
    only_on="cpu",
)
