"""A step in which every rank holds the same tokens: their partial outputs are summed."""

from collections.abc import Callable

import torch
from torch import Tensor

from qmoe.distributed._ranks import ParallelError, Ranks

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
        y = compute(x, ids, mixing).float()
    except Exception:
        report_failure(ranks, width)
        raise
    first = y[0] if len(y) else y.new_zeros(y.shape[1])
    notes, first = _first_message(ranks, width, first, layer, len(x), _checksum(x, ids, mixing))
    _compare(notes)
    return torch.cat([first[None], ranks.add_up(y[1:])]) if len(y) > 1 else first[None][: len(y)]


def report_failure(ranks: Ranks, width: int) -> None:
    _first_message(ranks, width, torch.zeros(0), FAILED, 0, 0)


def _first_message(
    ranks: Ranks, width: int, row: Tensor, *own: int
) -> tuple[list[list[float]], Tensor]:
    """Each rank has a place of its own for its notes, so the sum gathers them."""
    start = len(own) * ranks.size
    message = row.new_zeros(start + width)
    message[:start].view(ranks.size, -1)[ranks.rank] = row.new_tensor(own)
    message[start : start + len(row)] = row
    message = ranks.add_up(message)
    return message[:start].view(ranks.size, -1).tolist(), message[start : start + len(row)]


def _checksum(x: Tensor, ids: Tensor, mixing: Tensor) -> int:
    words = torch.cat([t.contiguous().view(torch.int16) for t in (x, ids.long(), mixing)], 1)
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
