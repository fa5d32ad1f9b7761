"""Finding out whether a module's call can be left out without losing anything."""

import warnings

from torch import nn
from torch.nn.modules import module as torch_module


def has_hooks(module: nn.Module) -> bool:
    """Whether it has forward or backward hooks of its own, or a replaced forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def warn_if_customized(name: str, module: nn.Module, *kinds: type[nn.Module]) -> None:
    """For a module whose weights are copied: warn if it does more than one of `kinds` would."""
    if has_hooks(module) or all(type(module).forward is not kind.forward for kind in kinds):
        warnings.warn(
            f"{name}: this {type(module).__name__} has hooks or a forward of its own, which the "
            "copy will not have",
            stacklevel=3,
        )


def has_global_hooks() -> bool:
    """Whether there are hooks on all modules."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
