"""Timing work that a GPU does after the host has moved on."""

import time
from statistics import median

import torch


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def seconds(work, cases, span: float, graphed: bool = True) -> float:
    """For one of `cases`: the median of five spans. A graph leaves Python out of both sides."""

    def each() -> None:
        for case in cases:
            work(*case)

    each()
    replay = each
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            each()
        replay = graph.replay

    def timed(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            replay()
        wait()
        return (time.perf_counter() - start) / count

    count = max(1, round(span / timed(1)))
    return median(timed(count) for _ in range(5 if span else 1)) / len(cases)


def copy_bandwidth(device: str, size: int, span: float) -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    return 2 * size / seconds(torch.empty_like(source).copy_, [[source]], span)
