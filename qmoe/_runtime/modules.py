"""Helpers for any nn.Module."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


def is_hooked(module: nn.Module) -> bool:
    """Whether calling it may do other than its class says."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_observed(module: nn.Module) -> bool:
    """`is_hooked`, or watched by a backward hook or by one that is registered for all modules."""
    own = module._backward_hooks or module._backward_pre_hooks
    return is_hooked(module) or bool(own or nn.modules.module._has_any_global_hook())


def uncompiled(module: nn.Module) -> nn.Module:
    """See through the wrappers of torch.compile and `capture`, which prefix every name."""
    while (inner := getattr(module, "_orig_mod", None)) is not None:
        module = inner
    return module


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout or gradients. Each part gets its own mode back."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode
