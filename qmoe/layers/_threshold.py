"""From how many picks on it pays to send experts to the card, as measured on this machine."""

import time
from collections.abc import Callable, Hashable

import torch

from qmoe import functional
from qmoe._runtime.link import link_to
from qmoe._runtime.transfers import Marker, on_host, refuse_replay
from qmoe.formats import QuantWeight, Weight, tensors_of
from qmoe.kernels import get_backend

_SAMPLE = 1 << 28  # bytes of weights: more than a processor's caches keep
_ROWS = 32  # for each expert; with so many, arithmetic limits the CPU
_ROUNDS = 3  # the first brings the pages in

_rows_per_expert: dict[Hashable, float] = {}


def measured_threshold(stack: Weight, like: torch.Tensor) -> float:
    """The picks that take the CPU as long as sending `stack`, for inputs `like` these.

    The card's own time is left out, since it computes one layer while the next is sent.
    """
    form = stack.scheme if isinstance(stack, QuantWeight) else stack.dtype
    key = form, stack.shape, like.device, get_backend(), torch.get_num_threads()
    if key not in _rows_per_expert:
        refuse_replay("it measures the CPU and the link to the card")
        # The first figure stays, since a pass that is recomputed must go the same way again.
        _rows_per_expert.setdefault(key, _measure(stack, like))
    return _rows_per_expert[key] * stack.shape[0]


def _tensors(weight: Weight) -> list[torch.Tensor]:
    return [*tensors_of(weight).values()] if isinstance(weight, QuantWeight) else [weight]


@torch.no_grad()
def _measure(stack: Weight, like: torch.Tensor) -> float:
    total, _, width = stack.shape
    count = min(max(_SAMPLE * total // sum(t.nbytes for t in _tensors(stack)), 1), total)
    sample = stack.select(slice(count)) if isinstance(stack, QuantWeight) else stack[:count]
    rows = like.new_ones(count * _ROWS, width)
    ends = torch.arange(1, count + 1, device="cpu") * _ROWS

    def seconds(work: Callable[[], object]) -> float:
        Marker(like).wait()
        start = time.perf_counter()
        work()
        Marker(like).wait()
        return time.perf_counter() - start

    def compute() -> None:
        on_host(lambda x: functional.grouped_linear(x, sample, ends), rows)

    def send() -> None:
        link_to(like.device).send(_tensors(sample))

    computing, sending = (min(seconds(work) for _ in range(_ROUNDS)) for work in (compute, send))
    return _ROWS * sending / computing
