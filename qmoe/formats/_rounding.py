"""Data-free rounding of float weights to codes."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._minifloats import (
    FP4_MAX,
    FP8_MAX,
    HIFLOAT8_FINEST,
    decode_e8m0,
    encode_e2m1,
    encode_hifloat8,
)
from qmoe.formats._packing import pack_int4
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight, copy_into

_CHUNK = 1 << 18  # weights rounded at once: the float temporaries stay small, and in cache
_INT4_PEAK_CODES = (-8.0, -7.0, -7.5, -8.5, -9.0)


def round_into(result: QuantWeight, weight: Tensor) -> None:
    """Fill `result` from the float `weight`. This is the definition that the kernel follows."""
    if weight.ndim > 2:
        for i, matrix in enumerate(weight):
            round_into(result.select(i), matrix)
        return
    if result.row_scale is not None:
        # Files store the reciprocal, and this number is the reciprocal of its own reciprocal.
        peak = torch.stack(weight.aminmax()).float().abs().max().clamp(min=1e-30)
        result.row_scale.copy_(1 / (FP4_MAX * FP8_MAX / peak))
    step = max(1, _CHUNK // weight.shape[1])
    if result.scheme.weights == "fp8":
        step = result.scheme.group_size or step  # its groups are squares, a row of them at a time
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        target, values = result.select(rows), weight[rows].float()
        if target.row_scale is not None:
            values = values / target.row_scale
        copy_into(target, _round_rows(values, result.scheme))


def _round_rows(rows: Tensor, scheme: Scheme) -> QuantWeight:
    k = rows.shape[1]
    size = min(scheme.group_size or k, k)
    groups = rearrange(pad(rows, (0, -k % size)), "n (g size) -> n g size", size=size)
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    if not (low.isfinite().all() and high.isfinite().all()):
        raise ValueError("weight: holds NaN or infinity, so it cannot be quantized")

    offset = None
    if scheme.weights in ("int8", "int4"):
        q, scale, offset = _round_to_integers(groups, low, high, scheme)
    else:
        q, scale = _round_to_floats(groups, torch.maximum(high, -low), scheme)
    q = q.flatten(1)[:, :k]
    return QuantWeight(pack_int4(q) if scheme.bits == 4 else q, scale[..., 0], offset, scheme, k)


def _round_to_floats(groups: Tensor, peak: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    if scheme.weights == "mxfp4":
        # The peak lands in [4, 8), as the MX specification has it; what passes 6 saturates.
        scale = (peak.frexp().exponent + 124).masked_fill(peak == 0, 127).clamp(min=0).byte()
        return encode_e2m1(groups / decode_e8m0(scale)) - 8, scale  # pack_int4 adds the 8 again
    if scheme.weights == "nvfp4":
        scale = _storable((peak / FP4_MAX).clamp(max=FP8_MAX), scheme.scale_dtype)
        return encode_e2m1(groups / scale) - 8, scale
    if scheme.weights == "hif8":
        scale = _storable(peak / HIFLOAT8_FINEST, scheme.scale_dtype)
        return encode_hifloat8(groups / scale, saturate=True), scale
    if scheme.group_size:
        peak = peak.amax(0).expand_as(peak)
    scale = _storable(peak / FP8_MAX, scheme.scale_dtype)
    return (groups / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn), scale


def _round_to_integers(
    groups: Tensor, low: Tensor, high: Tensor, scheme: Scheme
) -> tuple[Tensor, Tensor, Tensor | None]:
    lowest, highest = -(2 ** (scheme.bits - 1)), 2 ** (scheme.bits - 1) - 1
    if scheme.offsets:
        scale = (high - low) / (highest - lowest)
    elif scheme.bits == 4:
        scale = _search_int4_scale(groups, peak=torch.where(high >= -low, high, low))
    else:
        scale = torch.maximum(high, -low) / highest
    scale = _storable(scale, scheme.scale_dtype)

    # Codes are rounded against the scale as it is stored, so its own rounding costs nothing.
    q, offset = (groups / scale).round_(), None
    if scheme.offsets:
        offset = (low / scale - lowest).round().clamp(-highest, -lowest)
        q, offset = q - offset, offset.squeeze(-1)
    return q.clamp_(lowest, highest).to(torch.int8), scale, offset


def _search_int4_scale(groups: Tensor, peak: Tensor) -> Tensor:
    """Map each group's signed peak to about -8, refit by least squares, and keep the best try.

    The sign lets the peak use -8, the code that has no positive twin, so scales may be negative.
    """
    unit = groups / peak.masked_fill(peak == 0, 1)
    best_scale, best_fit = torch.zeros_like(peak), torch.zeros_like(peak)
    for code in _INT4_PEAK_CODES:
        q = (unit * code).round_().clamp_(-8, 7)
        overlap = (q * unit).sum(-1, keepdim=True)
        scale = overlap / q.square_().sum(-1, keepdim=True).clamp(min=1)
        fit = scale * overlap  # the squared error is |unit|^2 - fit
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    return best_scale * peak


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to `dtype`. An all-zero group gets 1, and no other is flushed to zero."""
    limits = torch.finfo(dtype)
    size = scale.abs().clamp(min=limits.tiny * limits.eps).masked_fill(scale == 0, 1)
    stored = size.copysign(scale + 0.0).to(dtype).float()  # adding zero clears the sign of -0
    if not stored.isfinite().all():
        raise ValueError(f"weight: too large for {dtype} scales")
    return stored
