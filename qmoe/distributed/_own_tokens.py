"""A step in which each rank holds its own tokens: an all-to-all to the experts, and one back.

A token goes once to each rank that has any of its experts, and comes back as their weighted sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qmoe._runtime.checks import FLOATS
from qmoe.distributed._ranks import ParallelError, Ranks, as_bytes
from qmoe.distributed._shared_tokens import FAILED, Compute

IDLE = -2  # in place of a layer's number


class Header(NamedTuple):
    """What a rank tells each of the others before the tokens travel."""

    layer: int
    dtype: int = 0  # in FLOATS
    top_k: int = 0
    tokens: int = 0


def exchange_headers(ranks: Ranks, headers: Sequence[Header]) -> tuple[Header | None, list[int]]:
    """The step that the busy ranks agree on, and how many tokens each will send to this one."""
    ones = [1] * ranks.size
    heard = [Header(*row) for row in ranks.all_to_all(torch.tensor(headers), ones, ones).tolist()]
    layers = [header.layer for header in heard]
    if FAILED in layers and headers[0].layer != FAILED:
        raise ParallelError(f"rank {layers.index(FAILED)} failed in this layer")
    steps = {header._replace(tokens=0) for header in heard if header.layer != IDLE}
    if len(steps) > 1 and FAILED not in layers:
        found = ", ".join(
            f"rank {rank} is at layer {n.layer} with {FLOATS[n.dtype]} and top_k = {n.top_k}"
            for rank, n in enumerate(heard)
            if n.layer != IDLE
        )
        raise ParallelError(f"the ranks are out of step: {found}")
    return next(iter(steps), None), [header.tokens for header in heard]


def dispatch_and_combine(
    ranks: Ranks,
    layer: int,
    shares: Sequence[range],
    compute: Compute,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Send this rank's tokens to their experts' ranks, and sum the answers in fp32."""
    wanted = torch.stack([((ids >= s.start) & (ids < s.stop)).any(1) for s in shares])
    sent, tokens = wanted.sum(1).tolist(), wanted.nonzero()[:, 1]
    step = Header(layer, FLOATS.index(x.dtype), ids.shape[1])
    parts = x, ids.clamp(max=shares[-1].stop).int(), weights.float()
    rows = torch.cat([as_bytes(t) for t in parts], 1)[tokens]
    _, received = exchange_headers(ranks, [step._replace(tokens=count) for count in sent])
    answers = serve(ranks, step, compute, rows, sent, received).to(x.device)
    y = torch.zeros_like(x, dtype=torch.float32)
    # A rank at a time, so that no token is added to twice at once and the sums repeat to the bit.
    for own, answer in zip(tokens.split(sent), answers.split(sent), strict=True):
        y.index_add_(0, own, answer.float())
    return y


def no_rows(step: Header, hidden: int) -> Tensor:
    width = hidden * FLOATS[step.dtype].itemsize + 8 * step.top_k
    return torch.empty((0, width), dtype=torch.uint8)


def serve(
    ranks: Ranks,
    step: Header,
    compute: Compute,
    rows: Tensor,
    sent: Sequence[int],
    received: Sequence[int],
) -> Tensor:
    """Send `rows` out, answer those that arrive, and return the answers to this rank's own."""
    picks, dtypes = 4 * step.top_k, (FLOATS[step.dtype], torch.int32, torch.float32)
    with ranks.uninterrupted():
        arrived = ranks.all_to_all(rows, sent, received)
        fields = arrived.split([arrived.shape[1] - 2 * picks, picks, picks], 1)
        return ranks.all_to_all(compute(*map(_as, fields, dtypes)), received, sent)


def _as(data: Tensor, dtype: torch.dtype) -> Tensor:
    values = data.new_empty((len(data), data.shape[1] // dtype.itemsize), dtype=dtype)
    if values.numel():
        values.view(torch.uint8).copy_(data)
    return values
