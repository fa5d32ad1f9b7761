"""A step in which every rank holds the same tokens: their partial outputs are summed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qmoe.distributed._ranks import ParallelError, Ranks, as_bytes

Compute = Callable[[Tensor, Tensor, Tensor], Tensor]  # this rank's experts' part of the answer

FAILED = -1  # in place of a layer's number
_PRIME = 16777213  # below 2^24, so that a checksum is exact in fp32


def sum_over_ranks(
    ranks: Ranks, layer: int, width: int, compute: Compute, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """Add up the ranks' partial outputs, in fp32.

    A sum of different tokens' answers would look like an answer, so the ranks compare headers.
    Those travel with the first token, in a message whose size no rank can get wrong. So a decode
    step needs a single collective.
    """
    try:
        # A copy, since the sum is formed in place, and a hook may hold what the experts returned.
        y = x.new_empty(x.shape, dtype=torch.float32).copy_(compute(x, ids, weights))
        checksum = _checksum(x, ids, weights)
    except Exception:
        report_failure(ranks, width)
        raise
    with ranks.uninterrupted():
        headers = _sum_first_row(ranks, width, y[:1].view(-1), layer, len(x), checksum)
        if len(y) > 1 and all(own == headers[0] for own in headers):
            y[1:] = ranks.all_reduce(y[1:])
    _compare(headers)
    return y


def report_failure(ranks: Ranks, width: int) -> None:
    _sum_first_row(ranks, width, torch.zeros(0, dtype=torch.float32), FAILED, 0, 0)


def _sum_first_row(ranks: Ranks, width: int, row: Tensor, *own: int) -> list[list[float]]:
    """Sum `row` in place, and gather the headers, in one hop where a ring would take many."""
    message, ones = row.new_zeros(len(own) + width), [1] * ranks.size
    message[: len(own) + len(row)] = torch.cat([row.new_tensor(own), row])
    headers, rows = ranks.all_to_all(message.expand(ranks.size, -1), ones, ones).split(
        [len(own), width], 1
    )
    # One by one: torch's own order of summing depends on the processor, and all must agree.
    row.copy_(functools.reduce(torch.add, rows[:, : len(row)]))
    return headers.tolist()


def _checksum(x: Tensor, ids: Tensor, weights: Tensor) -> int:
    words = torch.cat([as_bytes(t) for t in (x, ids.long(), weights)], 1).view(torch.int16)
    places = (torch.arange(1, n + 1, device=x.device) for n in reversed(words.shape))
    rows = (words * (next(places) % 65521).int()).sum(1) % _PRIME
    return int((rows * next(places) % _PRIME).sum()) % _PRIME


def _compare(headers: list[list[float]]) -> None:
    layers, counts, _ = zip(*([int(n) for n in own] for own in headers), strict=True)
    if FAILED in layers:
        raise ParallelError(f"rank {layers.index(FAILED)} failed in this layer")
    if len(set(layers)) > 1:
        raise ParallelError(f"the ranks are at different layers: {list(layers)}")
    if any(own != headers[0] for own in headers):
        raise ParallelError(
            f"the ranks hold different tokens, {list(counts)} of them. Give each the same input, "
            "the same seed for sampling and the same backend, or use tokens='own'"
        )
