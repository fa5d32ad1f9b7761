"""The meta device as a second device, whose tensors refuse to mix with the CPU's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class MetaCard(TorchDispatchMode):
    """Within it, a copy from there to the CPU gives zeros."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        to_cpu = func is torch.ops.aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if to_cpu and args[0].is_meta:
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return func(*args, **kwargs)


def on_cpu(model):
    """The names of its parameters that are there."""
    return {name for name, parameter in model.named_parameters() if parameter.is_cpu}


def of_experts(model):
    return {name for name, _ in model.named_parameters() if ".experts." in name}
