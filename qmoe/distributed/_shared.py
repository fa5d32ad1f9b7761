"""A step in which every rank holds the same tokens: their partial outputs are summed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qmoe.distributed._ranks import ParallelError, Ranks, as_bytes

Compute = Callable[[Tensor, Tensor, Tensor], Tensor]  # this rank's experts' part of the answer

FAILED = -1  # in place of a layer's number
_PRIME = 16777213  # below 2^24, so that a checksum is exact in fp32


def sum_of_shares(
    ranks: Ranks, layer: int, width: int, compute: Compute, x: Tensor, ids: Tensor, mixing: Tensor
) -> Tensor:
    """A sum of different tokens' answers would look like an answer, so the ranks compare notes.

    Those travel with the first token, in a message whose size no rank can get wrong. So a decode
    step needs a single collective.
    """
    try:
        y, checksum = compute(x, ids, mixing).float().contiguous(), _checksum(x, ids, mixing)
    except Exception:
        report_failure(ranks, width)
        raise
    with ranks.unbroken():
        notes = _add_first(ranks, width, y[:1].view(-1), layer, len(x), checksum)
        if len(y) > 1 and all(own == notes[0] for own in notes):
            y[1:] = ranks.add_up(y[1:])
    _compare(notes)
    return y


def report_failure(ranks: Ranks, width: int) -> None:
    _add_first(ranks, width, torch.zeros(0, dtype=torch.float32), FAILED, 0, 0)


def _add_first(ranks: Ranks, width: int, row: Tensor, *own: int) -> list[list[float]]:
    """Sum `row` in place, and gather the notes, in one hop where a ring would take many."""
    message, ones = row.new_zeros(len(own) + width), [1] * ranks.size
    message[: len(own) + len(row)] = torch.cat([row.new_tensor(own), row])
    notes, rows = ranks.trade(message.expand(ranks.size, -1), ones, ones).split(
        [len(own), width], 1
    )
    # One by one: torch's own order of summing depends on the processor, and all must agree.
    row.copy_(functools.reduce(torch.add, rows[:, : len(row)]))
    return notes.tolist()


def _checksum(x: Tensor, ids: Tensor, mixing: Tensor) -> int:
    words = torch.cat([as_bytes(t) for t in (x, ids.long(), mixing)], 1).view(torch.int16)
    places = (torch.arange(1, n + 1, device=x.device) for n in reversed(words.shape))
    rows = (words * (next(places) % 65521).int()).sum(1) % _PRIME
    return int((rows * next(places) % _PRIME).sum()) % _PRIME


def _compare(notes: list[list[float]]) -> None:
    layers, counts, _ = zip(*([int(n) for n in own] for own in notes), strict=True)
    if FAILED in layers:
        raise ParallelError(f"rank {layers.index(FAILED)} failed in this layer")
    if len(set(layers)) > 1:
        raise ParallelError(f"the ranks are at different layers: {list(layers)}")
    if any(own != notes[0] for own in notes):
        raise ParallelError(
            f"the ranks hold different tokens, {list(counts)} of them. Give each the same input, "
            "the same seed for sampling and the same backend, or use tokens='own'"
        )
