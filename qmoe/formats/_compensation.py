"""Rounding that makes up for its own errors, given the inputs that a weight will meet.

It is GPTQ (Frantar et al., 2022), which lowers ``trace((W - Q) H (W - Q).T)`` for ``H = X.T X``.
Columns are rounded one after another, and each one's error is spread over those still to come.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._rounding import Grid, fit_grid, packed, search_int4_grid
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight

_BLOCK = 32  # columns whose errors are passed on in one matmul
_MOST_WEIGHTS = 1 << 23  # of each matrix at once, which bounds the temporaries of a large head
_INT4_PEAK_CODES = [-6.6 - 0.25 * i for i in range(13)]
# How much of a group's range to try to cover. fp4 is sparse at the top, so more may be better.
_REACHES = {
    "int8": (1.0, 0.99, 0.98, 0.97),
    "int4": (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8, 0.7),
    "mxfp4": (1.0, 2.0),
    "nvfp4": (1.0, 0.9, 1.1, 1.35, 1.5),
}


def compensate(result: QuantWeight, weight: Tensor, hessian: Tensor) -> None:
    """Round `weight`, fp32 ``[B, N, K]``, into `result`, which holds its data-free rounding.

    fp8 and hif8 keep their scales, which hardly matter to them, and nvfp4 its row scales.

    Args:
        hessian: ``[B, K, K]``, positive definite.
    """
    k = weight.shape[-1]
    size = min(result.scheme.group_size or k, k)
    if spare := -k % size:  # columns of zeros that nothing is correlated with
        hessian = pad(hessian, (0, spare, 0, spare))
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal[:, k:] = diagonal[:, :k].amin(1, keepdim=True)
    importance = hessian.diagonal(dim1=1, dim2=2)
    order = _most_important_first(importance, size)
    spread = _spread(torch.stack([h[o][:, o] for h, o in zip(hessian, order, strict=True)]))
    importance = importance.gather(1, order)[..., None]

    step = max(1, _MOST_WEIGHTS // k)
    for first in range(0, weight.shape[1], step):
        rows = slice(None), slice(first, first + step)
        target, values = result.select(rows), weight[rows]
        values = pad(values if target.row_scale is None else values / target.row_scale, (0, spare))
        _round_columns(target, _reordered(values.mT, order), spread, importance, order, size)


def _most_important_first(importance: Tensor, size: int) -> Tensor:
    """Early columns are made up for best. Groups stay together, so no order need be stored."""
    groups = importance.unflatten(1, (-1, size))
    within = groups.argsort(dim=2, descending=True, stable=True)
    ranked = groups.amax(2).argsort(dim=1, descending=True, stable=True)
    return (_reordered(within, ranked) + size * ranked[..., None]).flatten(1)


def _reordered(stack: Tensor, order: Tensor) -> Tensor:
    return torch.stack([matrix[rows] for matrix, rows in zip(stack, order, strict=True)])


def _spread(hessian: Tensor) -> Tensor:
    """``[B, K, K]``: the share of column `j`'s error that a later column `i` gives up, at [i, j].

    It is the Cholesky factor of the inverse, with a unit diagonal. Factoring H backwards and
    inverting that triangle gives it without the inverse of H.
    """
    root = torch.linalg.cholesky(hessian.flip(1, 2).double()).flip(1, 2).mT
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    root = root / root.diagonal(dim1=1, dim2=2)[..., None]
    spread = torch.linalg.solve_triangular(root, identity, upper=False, unitriangular=True)
    return spread.float().contiguous()


def _round_columns(
    result: QuantWeight,
    columns: Tensor,
    spread: Tensor,
    importance: Tensor,
    order: Tensor,
    size: int,
) -> None:
    """`columns` is ``[B, K, N]``, in `order`. Each is replaced by its error once it is rounded."""
    scheme, stack = result.scheme, torch.arange(len(columns), device=columns.device)

    def catch_up(first: int, end: int, since: int) -> None:
        columns[:, first:end] -= spread[:, first:end, since:first] @ columns[:, since:first]

    codes = []
    for start in range(0, columns.shape[1], size):
        stop, group = start + size, order[:, start] // size
        catch_up(start, stop, 0)
        if scheme.weights in _REACHES:
            grid = _search_grid(columns[:, start:stop].mT, scheme, importance[:, start:stop])
            for stored, found in (result.scale, grid.scale), (result.offset, grid.offset):
                if stored is not None and found is not None:
                    for b, g in enumerate(group.tolist()):
                        stored[b, :, g] = found[b, :, 0]
        else:
            scale = result.scale[stack, :, group, None]
            grid = Grid(scheme, scale, scale.float())
        for first in range(start, stop, _BLOCK):
            end = min(first + _BLOCK, stop)
            catch_up(first, end, start)
            for j in range(first, end):
                catch_up(j, j + 1, first)
                column = columns[:, j, :, None]
                q = grid.encode(column)
                column -= grid.decode(q)
                codes.append(q[..., 0].view(torch.uint8) if scheme.weights == "fp8" else q[..., 0])

    found = _reordered(torch.stack(codes, 1), order.argsort())[:, : result.in_features].mT
    result.codes.copy_(packed(found, scheme).view(result.codes.dtype))


def _search_grid(groups: Tensor, scheme: Scheme, importance: Tensor) -> Grid:
    """For ``[B, N, size]``: of several grids, the one with the least weighted squared error."""
    if scheme.weights == "int4" and not scheme.offsets:
        return search_int4_grid(groups, scheme, _INT4_PEAK_CODES, importance)
    grids = [fit_grid(groups, scheme, reach) for reach in _REACHES[scheme.weights]]
    errors = [(grid.decode(grid.encode(groups)) - groups).square() @ importance for grid in grids]
    best = torch.stack(errors).argmin(0, keepdim=True)

    def chosen(field: str) -> Tensor:
        return torch.stack([getattr(grid, field) for grid in grids]).gather(0, best)[0]

    return Grid(
        scheme, chosen("scale"), chosen("step"), chosen("offset") if scheme.offsets else None
    )
