"""Adding a small update to a weight that is quantized already.

The weight lies on its grid, so rounding to the nearest code would undo any update of less than half
a step, and a new grid would add a second quantization's error. Here the grid stays, and a few codes
move by a whole step in place of many by a fraction.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._codings import Coding
from qmoe.formats._rounding import fit_grid, round_into
from qmoe.formats._weight import (
    QuantWeight,
    channel_scales,
    group_width,
    map_tensors,
    per_channel,
    restacked,
    tensors_of,
)

_CHUNK = 1 << 17  # weights that are rounded at once, in cache
_MOST_WEIGHTS = 1 << 23  # of each matrix at once, which bounds the temporaries of a large head
_BLOCK = 32  # columns whose errors are passed on in one matmul
_ENOUGH = 0.97  # of a row's update, for the nearest codes to be taken
_TABLE_LOSS = 1.7  # over 4 ** bits: the share by which even a fresh rounding shrinks a row
_BETTER = 0.75  # a group gets a new grid if that leaves less than this share of the squared error


class Moments(NamedTuple):
    """What is known of the inputs that a stack of matrices will meet.

    Attributes:
        hessian: ``[B, K, K]``, their second moments.
        damping: ``[B, K]``, positive: how much it costs to depart from the data-free codes.
    """

    hessian: Tensor
    damping: Tensor


def with_update(
    weight: QuantWeight,
    update: Tensor,
    random: torch.Generator | None,
    moments: Moments | None = None,
    *,
    parts: int = 1,
) -> QuantWeight:
    """``weight + update``, both ``[B, N, K]``, in new tensors of the same scheme.

    Args:
        random: a generator on the CPU, or None to take the nearest codes.
        parts: the rows are this many matrices, such as gate and up, which share no scale.
    """
    result = map_tensors(weight, lambda t: t.clone(memory_format=torch.contiguous_format))
    plain = replace(weight.scheme, static=False, ordered=False)
    stored = result._replace(scheme=plain, order=None, input_scale=None, input_offset=None)
    if result.order is not None:
        # Each part is taken by itself, with its columns as they are stored.
        orders, count = result.order.flatten(0, 1).long(), result.order.shape[1]
        stored, parts = restacked(stored, len(orders)), max(parts // count, 1)
        update = update.reshape(stored.shape).take_along_dim(orders[:, None], 2)
        if moments:
            moments = _reordered(Moments(*(t.repeat_interleave(count, 0) for t in moments)), orders)

    target = torch.empty_like(update)
    for rows in _chunks(stored, parts):
        chunk, change = stored.select(rows), update[rows]
        old = chunk.dequantize()
        target[rows] = wanted = old + change
        _refit_groups(chunk, wanted)
        grid = _Grid.of(chunk)
        values = wanted if random is None else _rounded(grid, old, change, random)
        _store(chunk, grid.encode(values))
    if moments:
        _compensate(stored, target, moments)
    return result


class _Grid(NamedTuple):
    """The values that each single weight can take. A file's offsets may be fractions."""

    coding: Coding
    step: Tensor
    offset: Tensor | None

    @staticmethod
    def of(weight: QuantWeight) -> "_Grid":
        offset = None if weight.offset is None else per_channel(weight, weight.offset)
        return _Grid(weight.scheme.coding, channel_scales(weight), offset)

    def map(self, change: Callable[[Tensor], Tensor]) -> "_Grid":
        offset = None if self.offset is None else change(self.offset)
        return _Grid(self.coding, change(self.step), offset)

    def _units(self, values: Tensor) -> Tensor:
        units = (values / self.step).nan_to_num_()  # a pruned group may have a scale of zero
        return units if self.offset is None else units - self.offset

    def _values(self, units: Tensor) -> Tensor:
        return (units if self.offset is None else units + self.offset) * self.step

    def encode(self, values: Tensor) -> Tensor:
        return self.coding.encode(self._units(values))

    def nearest(self, values: Tensor) -> Tensor:
        return self._values(self.coding.decode(self.encode(values)))

    def either_side(self, values: Tensor, chance: Tensor) -> Tensor:
        """The value below or above, so that the mean over a uniform `chance` is `values`."""
        if self.coding.integer:
            return self._values(self.coding.encode(self._units(values).add_(chance - 0.5)))
        if self.coding.levels:
            levels = values.new_tensor(self.coding.levels)
        else:
            codes = torch.arange(256, dtype=torch.uint8, device=values.device)
            levels = self.coding.decode(self.coding.unpack(codes.view(self.coding.storage), 512))
        levels, units = levels[levels.isfinite()].unique(), self._units(values)
        place = torch.bucketize(units, levels[1:-1])
        below, above = levels[place], levels[place + 1]
        return self._values(torch.where(chance * (above - below) < units - below, above, below))


def _store(weight: QuantWeight, codes: Tensor) -> None:
    weight.codes.copy_(weight.scheme.coding.pack(codes).view(weight.codes.dtype))


def _chunks(weight: QuantWeight, parts: int) -> Iterator[tuple[int, slice]]:
    count, n, k = weight.shape
    step, height = max(1, _CHUNK // k), n // parts
    if weight.scheme.coding.square_groups:
        step = weight.scheme.group_size or step  # a row of squares at a time
    for matrix in range(count):
        for top in range(0, n, height):
            for first in range(top, top + height, step):
                yield matrix, slice(first, min(first + step, top + height))


def _refit_groups(weight: QuantWeight, wanted: Tensor) -> None:
    """Give new scales to the groups that have outgrown theirs, or that held only zeros."""
    scheme, size = weight.scheme, group_width(weight)

    def grouped(values: Tensor) -> Tensor:
        return pad(values, (0, -values.shape[1] % size)).unflatten(1, (-1, size))

    def errors(candidate: QuantWeight) -> Tensor:
        error = grouped(_Grid.of(candidate).nearest(wanted) - wanted).square().sum(2)
        return error.sum(0) if scheme.coding.square_groups and scheme.group_size else error

    if scheme.coding.levels:
        _refit_rows(weight, wanted)
    values = wanted if weight.row_scale is None else wanted / weight.row_scale
    grid = fit_grid(grouped(values), scheme)
    scale = grid.scale[..., 0]
    if scheme.weights == "int4" and not (weight.scale < 0).any():  # as some engines need them
        scale = torch.where(scale < 0, scale * -8 / 7, scale)
    fresh = weight._replace(scale=scale.to(weight.scale.dtype))
    if weight.offset is not None and grid.offset is not None:
        fresh = fresh._replace(offset=grid.offset[..., 0].to(weight.offset.dtype))
    better = errors(fresh) < _BETTER * errors(weight)
    for own, new in (weight.scale, fresh.scale), (weight.offset, fresh.offset):
        if own is not None and new is not None:
            own.copy_(torch.where(better, new.float(), own.float()))


def _refit_rows(weight: QuantWeight, wanted: Tensor) -> None:
    """Round anew the rows of a table's weight whose peak is out of its int8 scales' reach."""
    assert weight.row_scale is not None
    reach = 127 * weight.scheme.coding.largest * weight.row_scale.float()
    if (outgrown := (wanted.abs() > reach).any(1)).any():
        round_into(fresh := weight.select(outgrown), wanted[outgrown])
        for name, tensor in tensors_of(fresh).items():
            getattr(weight, name)[outgrown] = tensor


def _rounded(grid: _Grid, old: Tensor, update: Tensor, random: torch.Generator) -> Tensor:
    """The sum at the nearest values, or stochastically in the rows where that would lose some.

    Moving just the codes whose update is largest would leave half the squared error. But that is a
    bias, not noise, and it does far more harm on text that the update was not made for.
    """
    wanted = old + update
    nearest = grid.nearest(wanted)
    kept, size = ((change * update).sum(1, keepdim=True) for change in (nearest - old, update))
    chance = torch.rand(old.shape, generator=random, dtype=old.dtype, device="cpu").to(old.device)
    lost_anyway = _TABLE_LOSS / 4**grid.coding.bits if grid.coding.levels else 0
    enough = _ENOUGH - lost_anyway / _BETTER  # a grid that is kept may be so much worse
    return torch.where(kept >= enough * size, nearest, grid.either_side(wanted, chance))


def _reordered(moments: Moments, orders: Tensor) -> Moments:
    pairs = zip(moments.hessian, orders, strict=True)
    hessian = torch.stack([matrix[order].index_select(1, order) for matrix, order in pairs])
    return Moments(hessian, moments.damping.gather(1, orders))


def _compensate(weight: QuantWeight, target: Tensor, moments: Moments) -> None:
    """Lower ``(Q - target) H (Q - target).T + damping * (Q - weight) ** 2`` over Q on the grid.

    This is GPTQ in the form that needs no inverse (LDLQ; Chee et al., 2023). GPTQ's damping would
    pull towards `target`, and so round the update away wherever the sample of inputs is silent.
    """
    orders = moments.hessian.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
    hessian, damping = _reordered(moments, orders)
    hessian.diagonal(dim1=1, dim2=2).add_(damping)
    root = torch.linalg.cholesky(hessian.flip(1, 2).double()).flip(1, 2).float()
    diagonal = root.diagonal(dim1=1, dim2=2)[..., None]
    feedback = (root.mT / diagonal).contiguous()  # [j, i]: what column j takes of i's error

    def columns(values: Tensor) -> Tensor:
        pairs = zip(values.expand(-1, -1, orders.shape[1]), orders, strict=True)
        return torch.stack([matrix.T.contiguous()[order] for matrix, order in pairs])

    step = max(1, _MOST_WEIGHTS // weight.in_features)
    for first in range(0, target.shape[1], step):
        rows = slice(None), slice(first, first + step)
        chunk, wanted = weight.select(rows), columns(target[rows])
        pull = (columns(chunk.dequantize()) - wanted) * damping[..., None]
        aims = wanted + torch.linalg.solve_triangular(root, pull, upper=True) / diagonal
        grid = _Grid.of(chunk)
        rounded = _round_in_turn(grid.map(columns), wanted, aims, feedback)
        back = torch.stack([m[o].T for m, o in zip(rounded, orders.argsort(), strict=True)])
        _store(chunk, grid.encode(back))


def _round_in_turn(grid: _Grid, wanted: Tensor, aims: Tensor, feedback: Tensor) -> Tensor:
    """Round the columns `aims`, ``[B, K, N]``, each after adding the earlier ones' errors."""
    errors = wanted.clone()
    for first in range(0, aims.shape[1], _BLOCK):
        block = slice(first, first + _BLOCK)
        aims[:, block] += feedback[:, block, :first] @ errors[:, :first]
        for j in range(aims.shape[1])[block]:
            aim = aims[:, j, None].baddbmm(feedback[:, j, None, first:j], errors[:, first:j])
            aims[:, j] = grid.map(itemgetter((slice(None), j))).nearest(aim[:, 0])
            errors[:, j] -= aims[:, j]
    return aims
