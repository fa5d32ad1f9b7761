"""The host's time for an op on the GPU's path, with the launch itself left out. It needs no card.

Kernels are compiled for Hopper, and all of qmoe's and Triton's Python runs, on small CPU tensors.

    python benchmarks/launch.py
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from statistics import median
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from qmoe import functional
from qmoe._runtime import devices
from qmoe.formats import QuantWeight
from qmoe.kernels import _backend


@contextlib.contextmanager
def without_a_card(launched: list[None]) -> Iterator[None]:
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )

    def load(kernel: CompiledKernel) -> None:
        kernel._run = launch

    def launch(*_: object) -> None:
        launched.append(None)

    with (
        mock.patch.object(devices, "GPU_TYPES", {"cpu"}),
        mock.patch.multiple(_backend, _default_on_gpu=lambda _: "triton"),
        mock.patch.multiple(torch.cuda, get_device_capability=lambda _: (9, 0)),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(CompiledKernel, "_init_handles", load),
    ):
        yield


def calls(device: str) -> dict[str, Callable[[], object]]:
    """Their sizes are small, so that on a card too it is the host that takes the time."""
    with torch.device(device):
        x, weight = torch.ones(16, 256).bfloat16(), torch.ones(256).bfloat16()
        ids, mixing, router = torch.zeros(16, 8).long(), torch.ones(16, 8), x.clone()
    dense = QuantWeight.zeros((256, 256), "w8a8", device)
    stacks = [QuantWeight.zeros((16, n, 256), "w4a8", device) for n in (512, 256)]
    return {
        "rms_norm": lambda: functional.rms_norm(x, weight),
        "linear": lambda: functional.linear(x, dense),
        "route": lambda: functional.route(x, router, 8),
        "experts": lambda: functional.experts(x, ids, mixing, *stacks),
    }


def microseconds(call: Callable[[], object], repeats: int = 100) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return 1e6 * (time.perf_counter() - start) / repeats

    return median(once() for _ in range(9))


@torch.inference_mode()
def main() -> None:
    print("| Op | Launches | Host time for each |\n|---|---|---|")
    with without_a_card(launched := []):
        for name, call in calls("cpu").items():
            launched.clear()
            call()
            count = len(launched)
            print(f"| `{name}` | {count} | {microseconds(call) / count:.0f} us |")


if __name__ == "__main__":
    main()
