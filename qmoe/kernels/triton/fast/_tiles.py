"""The tiles of the fast matmuls: the place to tune.

Hopper's were near the best of a sweep over experts of 2048 x 768 on an H200. Other cards get tiles
that fit 99 kB of shared memory. A choice may change only where the rows pass a power of two, up to
`MOST_ROWS` or `MOST_GROUPED_ROWS`, since `qmoe.functional` checks one input in each such range.
"""

from dataclasses import dataclass

import torch

from qmoe.formats import FP8_BLOCK
from qmoe.kernels._arguments import MOST_GROUPED_ROWS, MOST_ROWS
from qmoe.kernels.triton._launch import Constants, generation
from qmoe.kernels.triton.fast._weights import Form


@dataclass(frozen=True)
class Tile(Constants):
    """One program's share: `outputs` by `rows`, summed `step` channels at a time."""

    rows: int
    outputs: int
    step: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def _tallest(form: Form, device: torch.device) -> int:
    """FP4's decoding and FP8's second set of sums leave no registers for more rows."""
    roomy = form.operand != "fp8" and form.coding != "fp4"
    return 128 if generation(device) == 9 and roomy else 64


def grouped_rows(each: float, form: Form, device: torch.device) -> int:
    """A tile's rows, if each matrix has about `each`."""
    if each > MOST_GROUPED_ROWS:
        return _tallest(form, device)
    return 8 if each <= 4 else 32 if each <= 16 else 64


def grouped_tile(rows: int, form: Form, device: torch.device, few: bool = False) -> Tile:
    """With `few`, there are too few rows to fill the card with wide tiles."""
    if rows == 8:
        outputs = 128 if form.planes == 4 and not few else 64
        return _fitted(Tile(8, outputs, 256, 4, 5 if few and form.operand == "fp8" else 3), form)
    if rows <= 64:
        return _fitted(Tile(rows, 128, 128, 4 if generation(device) == 9 else 8, 3), form)
    step, stages = (64, 4) if form.planes == 2 else (128, 3 if form.planes == 4 else 4)
    return _fitted(Tile(128, 256, step, 8, stages), form)


def dense_tile(count: int, form: Form, device: torch.device) -> Tile:
    """One matrix has few tiles, so they stay narrow, and deep in loads, for longer."""
    if count <= 8:
        return _fitted(Tile(8, 32, 256, 2, 5), form)
    if count <= 128:
        return _fitted(Tile(16 if count <= 16 else 32, 64, 128, 4, 4), form)
    return grouped_tile(64 if count <= MOST_ROWS else _tallest(form, device), form, device)


def tile_for_widths(tile: Tile, widths: list[int], form: Form, device: torch.device) -> Tile:
    """Rows that are not aligned are stored a value at a time, which takes more registers."""
    aligned = all(width % 16 == 0 for width in widths)
    return tile if aligned or tile.rows <= 64 else grouped_tile(64, form, device)


def _fitted(tile: Tile, form: Form) -> Tile:
    step = FP8_BLOCK if form.operand == "fp8" else tile.step
    step = step // 2 if form.coding == "float" else step  # the same bytes
    return Tile(tile.rows, tile.outputs, step, tile.warps, tile.stages)


def transposed_tile(each: float, device: torch.device) -> Tile:
    """Its outputs are channels, and it steps over a matrix's rows."""
    if each > MOST_GROUPED_ROWS:
        return Tile(128, 128, 64, 8, 3)
    return Tile(64, 128, 64, 4 if generation(device) == 9 else 8, 3)
