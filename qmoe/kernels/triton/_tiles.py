"""The shape of a matmul's tile. The sizes are reasoned from the hardware's limits, not tuned."""

import math
from dataclasses import dataclass

import torch
import triton.language as tl

from qmoe._runtime.sizes import ceil_div
from qmoe.kernels._arguments import DEEPEST_EXACT
from qmoe.kernels.triton._groups import most_tiles
from qmoe.kernels.triton._inputs import Rows, block_of
from qmoe.kernels.triton._launch import ENOUGH_PROGRAMS, Constants, block_for
from qmoe.kernels.triton._weights import Form, Stack

FEW_ROWS = 16  # for each matrix. Up to here a matmul only streams its weights.

_ROUNDINGS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@dataclass(frozen=True)
class Tile(Constants):
    """One program's share: `outputs` by `rows`, summed `slices * step` channels at a time.

    Attributes:
        method: "whole" sums all of a row and scales it once, "stepwise" scales each step's sums,
            and "expanded" multiplies by W in floats, which serves any weight.
        slices: steps that are taken side by side, each by its own warps.
        block: of the activations' scales, as `block_of` gives it.
        first, width: the rows of each matrix that take part, and the result's columns.
    """

    method: str
    rows: int
    outputs: int
    step: int
    slices: int
    warps: int
    stages: int
    block: int
    first: int
    depth: int
    width: int
    transposed: bool
    rounding: tl.dtype

    def grid(self, count: int, groups: int | None) -> tuple[int]:
        """For `count` rows, and a group list of this length if there is one."""
        tiles = most_tiles(count, groups, self.rows) if groups else ceil_div(count, self.rows)
        return (tiles * ceil_div(self.width, self.outputs),)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def choose_tile(
    x: Rows,
    w: Stack,
    form: Form,
    count: int,
    *,
    weight_rows: tuple[int, int] | None = None,
    transposed: bool = False,
    rounding: torch.dtype = torch.float32,
    least_outputs: int = 16,
) -> Tile:
    """For `count` rows of `x`, spread over the stack."""
    first, used = weight_rows or (0, form.n)
    depth, width = (used, form.k) if transposed else (form.k, used)
    block, size = block_of(x), x.data.element_size()
    # The longest run of channels that has one scale on either side.
    run = math.gcd(form.group if form.groups > 1 else 0, block, 256)
    # Triton 3.6 miscompiles a product of interleaved nibbles that is less than 32 deep.
    shallow = run < (32 if form.nibbles else 16)
    if transposed or form.packed_rows or rounding != torch.float32 or shallow:
        method = "expanded"
    elif form.groups > 1 or block or w.offset is not None or (size == 1 and depth > DEEPEST_EXACT):
        method = "stepwise"
    else:
        method = "whole"
    widest = max(size, 1 if form.table_bits else w.codes.element_size())
    light = method != "expanded" and widest <= 2  # no operand is fp32, which takes three products

    each, slices = count / min(form.count, max(count, 1)), 1
    if each <= FEW_ROWS:
        # Memory bound: at least a cache line of each row per trip, and programs to fill the card.
        busy = min(form.count, count) * width
        outputs = max(least_outputs, block_for(busy // ENOUGH_PROGRAMS, 16, 64))
        step = min(run, 256 // widest) if method != "expanded" else 64
        if method == "stepwise" and step <= 64 and form.coding != "float":
            slices = min(8, (256 if form.nibbles else 128) // step)
        # Scaling the sums costs as much for each row of a tile, whether a token fills it or not.
        rows, warps, stages = 8 if slices > 1 and each <= (4 if form.count > 1 else 8) else 16, 4, 3
    else:
        # A stepwise tile holds two sets of sums, and with blocks a scale for each of its rows.
        rows = block_for(int(each), 32, 128 if light and not block else 64)
        outputs = 128 if light else 64
        warps, step = 8 if rows == 128 else 4, 32 if method == "expanded" else 128 // widest
        step = step if method == "expanded" else min(run, step)
        stages = 3 if step * widest >= 128 else 4
    step = min(step, block_for(depth, 32))
    shape = rows, outputs, step, slices, warps, stages
    return Tile(method, *shape, block, first, depth, width, transposed, _ROUNDINGS[rounding])
