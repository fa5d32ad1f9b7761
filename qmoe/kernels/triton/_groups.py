"""Finding a program's rows in a group list that only the card has seen."""

import triton
import triton.language as tl


@triton.constexpr_function
def _width(groups: int) -> int:
    """Room for one more group: the rows after the last."""
    return 1 << groups.bit_length()


@triton.jit
def group_bounds(
    ends: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each group starts and stops, and whether the list is bad. Then all groups are empty."""
    g = tl.arange(0, _width(GROUPS))
    stop = tl.where(g < GROUPS, tl.load(ends + g, g < GROUPS, other=0).to(tl.int64), count)
    start = tl.load(ends + g - 1, (g > 0) & (g <= GROUPS), other=0).to(tl.int64)
    start = tl.where(g > GROUPS, count, start)
    bad = tl.max((stop < start).to(tl.int32)) > 0
    return tl.where(bad, 0, start), tl.where(bad, tl.where(g == GROUPS, count, 0), stop), bad


@triton.jit
def entry(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """``values[index]``, or 0 beyond their end."""
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def find_tile(
    ends: tl.tensor, count: tl.tensor, tile: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Cut each group into tiles: this one's group and first row, the group's end, and `bad`.

    The rows after the last group are group `GROUPS`. A spare tile's first row is not below its end.
    """
    if ends is None:
        g, first, stop, bad = tile * 0, tile * ROWS, count, tile < 0
    else:
        starts, stops, bad = group_bounds(ends, count, GROUPS)
        tiles = (stops - starts + ROWS - 1) // ROWS
        passed = tl.cumsum(tiles, 0) <= tile
        g = tl.sum(passed.to(tl.int64))
        first = entry(starts, g) + (tile - tl.sum(tl.where(passed, tiles, 0))) * ROWS
        stop = entry(stops, g)
    return g, first, stop, bad


def most_tiles(count: int, groups: int, rows: int) -> int:
    """However the rows are grouped."""
    return min(count, count // rows + groups + 1)
