"""The machine's two limits, on torch's threads and with the active backend's instructions."""

import time
from collections.abc import Callable

import torch

from qmoe._runtime.memory import allocate
from qmoe.kernels.cpu._call import Call

# Places read side by side, and bytes prefetched ahead. Which is fastest depends on the processor.
PATTERNS = [(1, 2048), (2, 1024), (4, 0), (4, 512), (8, 0)]
PRODUCTS = 1 << 32


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fp32_peak(products: int = PRODUCTS) -> float:
    """Fused multiply-adds of fp32 per second, from registers alone."""
    return products / seconds(lambda: Call(None).run("qmoe_limit", products, 0, 0, 32))


class Limits:
    """Each call measures anew, so that a limit can take turns with what is held against it."""

    def __init__(self, megabytes: int = 512) -> None:
        self._memory = allocate((megabytes << 20,), torch.int8, "cpu", huge_pages=True).fill_(1)
        self._pattern = max(PATTERNS, key=lambda p: sorted(self._read(p) for _ in range(5))[2])

    def _read(self, pattern: tuple[int, int]) -> float:
        call, size = Call(self._memory), len(self._memory)
        return size / seconds(lambda: call.run("qmoe_limit", size, *pattern, 0))

    def bandwidth(self) -> float:
        """Bytes read per second."""
        return self._read(self._pattern)

    def multiply_peak(self, bits: int = 4) -> float:
        """Products of a weight of these bits and an int8, each added to a sum, per second."""
        return PRODUCTS / seconds(lambda: Call(None).run("qmoe_limit", PRODUCTS, 0, 0, bits))
