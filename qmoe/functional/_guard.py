"""Checking a GPU's matmul at its first use, since compilers have turned right kernels wrong."""

import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.devices import capturing
from qmoe.kernels import GUARDED_TYPES, general_only, warn_of_faults

Kernel = Callable[[Any, Any], None]

# Rounding costs under 0.01, or 0.02 where FP8 activations lie between two matmuls. One wrong
# column in 700 costs more than this.
_MOST_ERROR = 2**-5
_MOST_DRAWS = 8  # one token can pass that limit by chance, so a doubtful kernel gets more inputs


class Guard:
    """Which of an op's kernels has matched its definition, for each form of its arguments.

    Args:
        probe: gives the arguments with each tensor replaced by a recipe from `_probes`.
    """

    def __init__(
        self,
        name: str,
        probe: Callable[[Any], tuple[Any, ...]],
        outputs: Callable[[Any], Any],
        definition: Callable[[Any], Any],
        kernel: Kernel,
    ) -> None:
        self._name, self._probe, self._outputs, self._definition = name, probe, outputs, definition
        general = functools.partial(_in_general, kernel)
        self._kernels: dict[str, Kernel] = {"fast": kernel, "general": general}
        self.trusted: dict[tuple[Any, ...], Kernel | None] = {}

    def kernel_for(self, arguments: Any, device: torch.device) -> Kernel | None:
        """None if only the definition is to be trusted. The arguments have been checked."""
        if device.type not in GUARDED_TYPES or not arguments.x.numel():
            return self._kernels["fast"]
        key = device, self._probe(arguments)
        if key not in self.trusted:
            if capturing():  # nothing can be read back now
                return self._kernels["fast"]
            # In a context of its own, so that nobody takes its launches for the op's.
            self.trusted[key] = contextvars.Context().run(self._check, *key)
        return self.trusted[key]

    def _check(self, device: torch.device, recipes: Any) -> Kernel | None:
        @functools.cache
        def case(seed: int) -> tuple[Any, Tensor]:
            dice = torch.Generator().manual_seed(seed)
            made = (r.make(device, dice) if hasattr(r, "make") else r for r in recipes)
            small = type(recipes)(*made)
            with torch.autocast(device.type, enabled=False):
                return small, _first(self._definition(small)).float()

        faults: list[str] = []
        for name, kernel in self._kernels.items():
            if (fault := self._fault(kernel, case)) is None:
                if faults:
                    warn_of_faults(device, self._name, faults, f"the slower {name} kernel")
                return kernel
            faults.append(f"the {name} kernel {fault}")
        warn_of_faults(device, self._name, faults, "plain PyTorch, which is far slower,")
        return None

    def _fault(self, kernel: Kernel, case: Callable[[int], tuple[Any, Tensor]]) -> str | None:
        difference = size = 0.0
        for small, expected in map(case, range(_MOST_DRAWS)):
            results = self._outputs(small)
            actual = _first(results).zero_()  # it could be memory that holds the expected result
            try:
                kernel(results, small)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return f"did not compile or start ({type(error).__name__}: {error})"
            difference = math.hypot(difference, (actual.float() - expected).norm())
            size = math.hypot(size, expected.norm())
            if difference <= _MOST_ERROR * size:
                return None
        return f"had a relative error of {difference / size if size else difference:.2g}"


def _in_general(kernel: Kernel, results: Any, arguments: Any) -> None:
    token = general_only.set(True)
    try:
        kernel(results, arguments)
    finally:
        general_only.reset(token)


def _first(results: Any) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]
