"""Dynamic int8 quantization of activations."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe._runtime.checks import check_rows
from qmoe.formats import BLOCK
from qmoe.functional._op import define_op
from qmoe.kernels import ops


def quantize_activations(x: Tensor, *, per_token: bool = True) -> tuple[Tensor, Tensor]:
    """``codes = round(x * 127 / amax)`` and ``scale = amax / 127``.

    Values too small to scale up, zeros among them, give zero codes and a scale of 1. NaN or
    infinity gives zero codes and a NaN scale. The matmuls do this step themselves.

    Args:
        x: ``[..., K]``.
        per_token: take `amax` over each row, or else over each run of 32 channels.

    Returns:
        int8 codes ``[..., K]``, and fp32 scales ``[...]`` or ``[..., ceil(K / 32)]``.
    """
    return _op(_Arguments(x.detach(), per_token))


def saturate_int8(y: Tensor) -> Tensor:
    """The nearest int8; NaN gives 0."""
    return y.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def scale_to_fit(
    x: Tensor, largest: float, dim: int | tuple[int, ...] = -1, invert: bool = False
) -> tuple[Tensor, Tensor]:
    """fp32 `x` with `amax` over `dim` brought to `largest`: dynamic quantization, before rounding.

    Also returns the dequant scales or, with `invert`, the multipliers. Zeros, NaN and infinity are
    treated as in `quantize_activations`.
    """
    amax = x.abs().amax(dim, keepdim=True)
    top = torch.full_like(amax, largest)  # a Python scalar would be divided by way of a reciprocal
    multiplier = top / amax
    usable = multiplier.isfinite() & amax.isfinite()
    scale = multiplier if invert else amax / top
    scale = torch.where(usable, scale, torch.where(amax.isfinite(), 1.0, torch.nan))
    return torch.where(usable, x * multiplier, 0), scale.squeeze(dim)


def quantize_rows(x: Tensor, largest: int = 127, invert: bool = False) -> tuple[Tensor, Tensor]:
    """Codes, and each row's dequant scale or, with `invert`, its multiplier."""
    values, scale = scale_to_fit(x, largest, invert=invert)
    return values.round().to(torch.int8), scale


def round_activations(x: Tensor, per_token: bool) -> Tensor:
    """What is left of fp32 `x` after quantizing it. Gradients pass straight through."""
    codes, scale = _definition(_Arguments(x.detach(), per_token))
    scale = (
        scale[..., None] if per_token else scale.repeat_interleave(BLOCK, -1)[..., : x.shape[-1]]
    )
    return codes * scale + (x - x.detach())


class _Arguments(NamedTuple):
    x: Tensor
    per_token: bool


def _definition(a: _Arguments) -> tuple[Tensor, Tensor]:
    x, per_token = a
    if per_token:
        return quantize_rows(x.float())
    k = x.shape[-1]
    codes, scale = quantize_rows(pad(x.float(), (0, -k % BLOCK)).unflatten(-1, (-1, BLOCK)))
    return codes.flatten(-2)[..., :k], scale


def _outputs(a: _Arguments) -> tuple[Tensor, Tensor]:
    x, per_token = a
    *rows, k = check_rows("x", x)
    scales = rows if per_token else (*rows, (k + BLOCK - 1) // BLOCK)
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(scales, dtype=torch.float32)


def _kernel(out: tuple[Tensor, Tensor], a: _Arguments) -> None:
    (codes, scale), x, k = out, a.x, a.x.shape[-1]
    if a.per_token:
        return ops.quantize(out, x)
    blocks = pad(x, (0, -k % BLOCK)).reshape(-1, BLOCK)
    padded = codes.new_empty((*x.shape[:-1], k + -k % BLOCK))
    ops.quantize((padded, scale), blocks)
    codes.copy_(padded[..., :k])


_op = define_op(
    "quantize_activations",
    _Arguments,
    outputs=_outputs,
    definition=_definition,
    kernel=_kernel,
    differentiable=False,
)
