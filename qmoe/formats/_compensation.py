"""Rounding that makes up for its own errors, given the inputs that a weight will meet.

It is GPTQ (Frantar et al., 2022), which lowers ``trace((W - Q) H (W - Q).T)`` for ``H = X.T X``.
Columns are rounded one after another, and each one's error is spread over those still to come.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qmoe.formats._rounding import Grid, fit_grid, restore_energy, search_grid
from qmoe.formats._scheme import Scheme
from qmoe.formats._weight import QuantWeight

_BLOCK = 32  # columns whose errors are passed on in one matmul
_MOST_WEIGHTS = 1 << 23  # of each matrix at once, which bounds the temporaries of a large head


def compensate(result: QuantWeight, weight: Tensor, hessian: Tensor) -> None:
    """Round `weight`, fp32 ``[B, N, K]``, into `result`, which holds its data-free rounding.

    fp8 and hif8 keep their scales, which hardly matter to them, and nvfp4 its row scales. A group
    of zeros stays zero: it passes on the errors that it is given.

    Args:
        hessian: ``[B, K, K]``, positive definite.
    """
    k = weight.shape[-1]
    size = min(result.scheme.group_size or k, k)
    if spare := -k % size:  # columns of zeros that nothing is correlated with
        hessian = pad(hessian, (0, spare, 0, spare))
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        diagonal[:, k:] = diagonal[:, :k].amin(1, keepdim=True)
    order = _most_important_first(hessian.diagonal(dim1=1, dim2=2), size)
    factors = [_factor(h[o][:, o]) for h, o in zip(hessian, order, strict=True)]
    spread, importance = (torch.stack(parts) for parts in zip(*factors, strict=True))
    del factors
    importance = (importance * (order < k))[..., None]

    step = max(1, _MOST_WEIGHTS // k)
    for first in range(0, weight.shape[1], step):
        rows = slice(None), slice(first, first + step)
        target, values = result.select(rows), weight[rows]
        values = pad(values if target.row_scale is None else values / target.row_scale, (0, spare))
        _round_columns(target, _reordered(values.mT, order), spread, importance, order, size)
        if result.scheme.coding.restores_energy:
            restore_energy(target, weight[rows], hessian[:, :k, :k])


def _most_important_first(importance: Tensor, size: int) -> Tensor:
    """Early columns are made up for best. Groups stay together, so no order need be stored."""
    groups = importance.unflatten(1, (-1, size))
    within = groups.argsort(dim=2, descending=True, stable=True)
    ranked = groups.amax(2).argsort(dim=1, descending=True, stable=True)
    return (_reordered(within, ranked) + size * ranked[..., None]).flatten(1)


def _reordered(stack: Tensor, order: Tensor) -> Tensor:
    return torch.stack([matrix[rows] for matrix, rows in zip(stack, order, strict=True)])


def _factor(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """How errors are spread, ``[K, K]``, and what each column's then still costs, ``[K]``.

    At [i, j] is the share of column `j`'s error that a later column `i` gives up. That is the
    Cholesky factor of the inverse, with a unit diagonal. Factoring H backwards and inverting that
    triangle gives it without the inverse of H.
    """
    root = torch.linalg.cholesky(hessian.flip(0, 1).double()).flip(0, 1).mT
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    costs, root = root.diagonal().square(), root / root.diagonal()[:, None]
    spread = torch.linalg.solve_triangular(root, identity, upper=False, unitriangular=True)
    return spread.float().contiguous(), costs.float()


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

    empty = ~columns.unflatten(1, (-1, size)).any(2)[..., None]  # [B, groups, N, 1]
    any_empty = bool(empty.any())

    def pruned(values: Tensor, start: int) -> Tensor:
        return values.masked_fill(empty[:, start // size], 0) if any_empty else values

    codes = []
    for start in range(0, columns.shape[1], size):
        stop, group = start + size, order[:, start] // size
        catch_up(start, stop, 0)
        if scheme.coding.reaches:
            groups = pruned(columns[:, start:stop].mT, start)
            grid = _best_grid(groups, scheme, importance[:, start:stop])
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
                q = grid.encode(pruned(column, start))
                column -= grid.decode(q)
                # As bytes, since torch can do little with fp8.
                codes.append(q[..., 0].view(torch.uint8) if q.element_size() == 1 else q[..., 0])

    found = _reordered(torch.stack(codes, 1), order.argsort())[:, : result.in_features].mT
    result.codes.copy_(scheme.coding.pack(found).view(result.codes.dtype))


def _best_grid(groups: Tensor, scheme: Scheme, importance: Tensor) -> Grid:
    """For ``[B, N, size]``: of several grids, the one with the least weighted squared error."""
    if scheme.coding.peak_codes and not scheme.offsets:
        return search_grid(groups, scheme, scheme.coding.finer_peak_codes, importance)
    grids = [fit_grid(groups, scheme, reach) for reach in scheme.coding.reaches]
    errors = [(grid.decode(grid.encode(groups)) - groups).square() @ importance for grid in grids]
    best = torch.stack(errors).argmin(0, keepdim=True)

    def chosen(field: str) -> Tensor:
        return torch.stack([getattr(grid, field) for grid in grids]).gather(0, best)[0]

    return Grid(
        scheme, chosen("scale"), chosen("step"), chosen("offset") if scheme.offsets else None
    )
