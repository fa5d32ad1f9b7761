"""Telling a user that a kernel has failed its check on their card."""

import importlib
import warnings

import torch

from qmoe.kernels._backend import SlowPathWarning

GUARDED_TYPES = {"cuda"}  # the devices whose kernels are checked at their first use


def warn_of_faults(device: torch.device, checked: str, faults: list[str], remedy: str) -> None:
    """The warning names every version that a report of the fault would need."""
    triton = importlib.import_module("triton")
    warnings.warn(
        f"qmoe checked {checked} on {torch.cuda.get_device_name(device)}, with torch "
        f"{torch.__version__}, CUDA {torch.version.cuda} and triton {triton.__version__}: "
        f"{', and '.join(faults)}. It uses {remedy} for such inputs. Another version of "
        "triton may not have this fault.",
        SlowPathWarning,
        stacklevel=1,
    )
