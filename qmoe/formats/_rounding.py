"""Data-free rounding of float weights to codes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._minifloats import FP8_MAX, decode_e8m0
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight, copy_into

_CHUNK = 1 << 18  # weights rounded at once: the float temporaries stay small, and in cache
_PEAK_SCALE = 100  # the int8 scale that a row's peak asks for. The search may find a larger one.


def round_into(result: QuantWeight, weight: Tensor) -> None:
    """Fill `result` from the float `weight`. This is the definition that the kernel follows."""
    if weight.ndim > 2:
        for i, matrix in enumerate(weight):
            round_into(result.select(i), matrix)
        return
    if result.row_scale is not None:
        result.row_scale.copy_(row_scales(weight, result.scheme))
    step = max(1, _CHUNK // weight.shape[1])
    if result.scheme.coding.square_groups:
        step = result.scheme.group_size or step  # a row of squares at a time
    for first in range(0, len(weight), step):
        rows = slice(first, first + step)
        target, values = result.select(rows), weight[rows].float()
        if target.row_scale is not None:
            values = values / target.row_scale
        copy_into(target, _round_rows(values, result.scheme))
        if result.scheme.coding.restores_energy:
            restore_energy(target, weight[rows])


def restore_energy(result: QuantWeight, weight: Tensor, hessian: Tensor | None = None) -> None:
    """Stretch each row until its outputs have the mean square that those of `weight` have.

    The least squared error shrinks them, by 5% at two bits. Unlike noise, that adds up over an
    expert's three matrices and over the layers.
    """
    assert result.row_scale is not None
    unit = result.row_scale.float()  # in which no square overflows
    pair = weight / unit, result._replace(row_scale=None).dequantize()
    wanted, found = ((w * (w if hessian is None else w @ hessian)).sum(-1, True) for w in pair)
    result.row_scale.copy_(torch.where(found > 0, (wanted / found).sqrt(), 1) * unit)


def row_scales(weight: Tensor, scheme: Scheme) -> Tensor:
    """For a coding that has them: what broadcasts against ``[..., N, 1]``."""
    coding = scheme.coding
    if coding.levels:
        peaks = torch.maximum(*(t.float().abs() for t in weight.aminmax(dim=-1, keepdim=True)))
        return (peaks / (coding.largest * _PEAK_SCALE)).clamp(min=1e-36).to(coding.row_scale)
    # Files store the reciprocal, and this number is the reciprocal of its own reciprocal.
    peak = torch.stack(weight.aminmax()).float().abs().max().clamp(min=1e-30)
    return 1 / (coding.largest * FP8_MAX / peak)


def _round_rows(rows: Tensor, scheme: Scheme) -> QuantWeight:
    k = rows.shape[1]
    size = min(scheme.group_size or k, k)
    groups = rearrange(pad(rows, (0, -k % size)), "n (g size) -> n g size", size=size)
    grid = fit_grid(groups, scheme)
    if scheme.coding.levels and k % size:  # without a level at zero, the padding would count
        grid.scale[:, -1] = grid.step[:, -1] = fit_grid(groups[:, -1, : k % size], scheme).scale
    q = grid.encode(groups).flatten(1)[:, :k]
    offset = None if grid.offset is None else grid.offset[..., 0]
    return QuantWeight(scheme.coding.pack(q), grid.scale[..., 0], offset, scheme, k)


class Grid(NamedTuple):
    """The values that some groups of weights can take. The tensors broadcast against them.

    Attributes:
        scale: as it is stored, so that its own rounding costs nothing. `step` is its value.
    """

    scheme: Scheme
    scale: Tensor
    step: Tensor
    offset: Tensor | None = None

    def encode(self, values: Tensor) -> Tensor:
        """The nearest codes, saturating. Integers are still floats."""
        units = values / self.step
        return self.scheme.coding.encode(
            units if self.offset is None else units.round_().sub_(self.offset)
        )

    def decode(self, codes: Tensor) -> Tensor:
        units = self.scheme.coding.decode(codes)
        return (units if self.offset is None else units + self.offset) * self.step


def fit_grid(groups: Tensor, scheme: Scheme, reach: float = 1.0) -> Grid:
    """For groups along the last dimension. The grid spans `reach` times their range."""
    coding = scheme.coding
    if coding.peak_codes and not scheme.offsets:
        return search_grid(groups, scheme, coding.peak_codes)
    low, high = value_range(groups)
    low, high = low * reach, high * reach
    peak, offset = torch.maximum(high, -low), None
    if coding.scale_element == "e8m0":
        # The peak lands in [4, 8), as the MX specification has it; what passes 6 saturates.
        scale = (peak.frexp().exponent + 124).masked_fill(peak == 0, 127).clamp(min=0).byte()
        return Grid(scheme, scale, decode_e8m0(scale))
    if coding.square_groups and scheme.group_size:
        peak = peak.amax(0).expand_as(peak)
    scale = (high - low) / (2**scheme.bits - 1) if scheme.offsets else peak / coding.largest
    if coding.scale_element == "fp8":
        scale = scale.clamp(max=FP8_MAX)
    scale = _storable(scale, scheme.scale_dtype)
    if scheme.offsets:
        half = 2 ** (scheme.bits - 1)
        offset = (low / scale + half).round().clamp(1 - half, half)
        # Kernels sum codes and offsets apart, so in a group of zeros they would not quite cancel.
        offset = offset.masked_fill(peak == 0, 0)
    return Grid(scheme, scale, scale, offset)


def value_range(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Of each group, zero included."""
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    if not (low.isfinite().all() and high.isfinite().all()):
        raise ValueError("weight: holds NaN or infinity, so it cannot be quantized")
    return low, high


def search_grid(
    groups: Tensor, scheme: Scheme, peak_codes: Sequence[float], importance: Tensor | None = None
) -> Grid:
    """Map each group's signed peak to these codes, refit by least squares, and keep the best try.

    The sign, which the scale keeps, lets the peak use the lowest code: it has no positive twin.

    Args:
        importance: ``[..., size, 1]``, the weight of each column in the squared error.
    """

    def total(terms: Tensor) -> Tensor:
        return terms.sum(-1, keepdim=True) if importance is None else (importance.mT @ terms.mT).mT

    low, high = value_range(groups)
    peak = torch.where(high >= -low, high, low)
    unit = groups / peak.masked_fill(peak == 0, 1)
    best_scale, best_fit = torch.zeros_like(peak), torch.zeros_like(peak)
    for code in peak_codes:
        q = scheme.coding.decode(scheme.coding.encode(unit * code))
        overlap = total(q * unit)
        scale = overlap / total(q.square_()).clamp(min=1e-30)
        fit = scale * overlap  # the squared error is |unit|^2 - fit
        best_scale = torch.where(fit > best_fit, scale, best_scale)
        best_fit = torch.maximum(fit, best_fit)
    scale = _storable(best_scale * peak, scheme.scale_dtype)
    return Grid(scheme, scale, scale)


def _storable(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales to `dtype`. As a float, an all-zero group's is 1, and no other's is zero."""
    if dtype == torch.int8:
        return scale.round().clamp(-127, 127)
    limits = torch.finfo(dtype)
    size = scale.abs().clamp(min=limits.tiny * limits.eps).masked_fill(scale == 0, 1)
    stored = size.copysign(scale + 0.0).to(dtype).float()  # adding zero clears the sign of -0
    if not stored.isfinite().all():
        raise ValueError(f"weight: too large for {dtype} scales")
    return stored
