"""Checking a GPU's matmul at its first use, since compilers have turned right kernels wrong."""

import contextvars
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qmoe._runtime.devices import capturing
from qmoe.kernels import SlowPathWarning, general_only

Kernel = Callable[[Any, Any], None]

GUARDED_TYPES = {"cuda"}

# Rounding costs under 0.01, or 0.02 where FP8 activations lie between two matmuls. One wrong
# column in 700 costs more than this.
_MOST_ERROR = 2**-5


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
        dice = torch.Generator().manual_seed(0)
        small = type(recipes)(*(r.make(device, dice) if hasattr(r, "make") else r for r in recipes))
        with torch.autocast(device.type, enabled=False):
            expected = _first(self._definition(small)).float()
        faults: list[str] = []
        for name, kernel in self._kernels.items():
            if (fault := self._fault(kernel, small, expected)) is None:
                if faults:
                    self._warn(device, faults, f"the slower {name} kernel")
                return kernel
            faults.append(f"the {name} kernel {fault}")
        self._warn(device, faults, "plain PyTorch, which is far slower,")
        return None

    def _fault(self, kernel: Kernel, small: Any, expected: Tensor) -> str | None:
        results = self._outputs(small)
        actual = _first(results).zero_()  # it could be memory that holds the definition's result
        try:
            kernel(results, small)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"did not compile or start ({type(error).__name__}: {error})"
        difference, size = float((actual.float() - expected).norm()), float(expected.norm())
        if difference <= _MOST_ERROR * size:
            return None
        return f"had a relative error of {difference / size if size else difference:.2g}"

    def _warn(self, device: torch.device, faults: list[str], remedy: str) -> None:
        triton = importlib.import_module("triton")
        warnings.warn(
            f"qmoe checked {self._name} on {torch.cuda.get_device_name(device)}, with torch "
            f"{torch.__version__}, CUDA {torch.version.cuda} and triton {triton.__version__}: "
            f"{', and '.join(faults)}. It uses {remedy} for such inputs. Another version of "
            "triton may not have this fault.",
            SlowPathWarning,
            stacklevel=1,
        )


def _in_general(kernel: Kernel, results: Any, arguments: Any) -> None:
    token = general_only.set(True)
    try:
        kernel(results, arguments)
    finally:
        general_only.reset(token)


def _first(results: Any) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]
