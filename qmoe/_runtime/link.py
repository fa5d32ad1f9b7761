"""Sending large tensors to a card while it computes."""

import functools
import threading
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from qmoe._runtime.transfers import Marker, pinned_like, refuse_replay

_PIECE = 1 << 25  # bytes; torch rounds a pinned block up to a power of two
_PIECES_IN_FLIGHT = 4


def _start_upload(target: Tensor, source: Tensor) -> None:
    """Through pinned memory, which torch does not hand out again until the copy has run.

    A pageable copy runs at a tenth of the speed, and pinning `source` itself would take a mapped
    file into memory for good.
    """
    target.copy_(pinned_like(source).copy_(source), non_blocking=True)


class Link:
    """The way to one card: a stream of its own, beside the one that computes.

    The host launches kernels far sooner than the card runs them. So copies that are started at
    their place in a model still arrive ahead of their use, while the layers before it run.
    The waits in here only bound the memory. torch's allocators see to its safe reuse.
    """

    def __init__(self, device: torch.device) -> None:
        self._like, self._lock = torch.empty(0, device=device), threading.Lock()
        # torch hands out its few streams in turn, and graphs are captured on those of priority 0.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._pieces: deque[Marker] = deque()
        self._last_start: Marker | None = None

    def send(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies on the card, for what the current stream is given next."""
        refuse_replay("it sends weights to the card")
        device = self._like.device
        computing = torch.cuda.current_stream(device)
        with self._lock:
            # What was sent before the last call is then used up, so the card holds two at most.
            earlier, self._last_start = self._last_start, Marker(self._like)
            if earlier is not None:
                earlier.wait()
            with torch.cuda.stream(self._stream):
                copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
                for copy, tensor in zip(copies, tensors, strict=True):
                    self._fill(copy, tensor.detach())
            computing.wait_stream(self._stream)
        for copy in copies:
            copy.record_stream(computing)  # or the next call could overwrite it while it is read
        return copies

    def _fill(self, target: Tensor, source: Tensor) -> None:
        """In pieces, so that the host stages one while the card fetches another."""
        if source.is_contiguous():
            target, source = target.view(-1), source.view(-1)
        rows = max(_PIECE * len(source) // source.nbytes, 1)
        for pair in zip(target.split(rows), source.split(rows), strict=True):
            if len(self._pieces) == _PIECES_IN_FLIGHT:
                self._pieces.popleft().wait()
            _start_upload(*pair)
            self._pieces.append(Marker(self._like))


link_to = functools.cache(Link)
