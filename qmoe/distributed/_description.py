"""What the ranks must agree on about a model."""

import zlib

import torch
from torch import Tensor, nn

from qmoe.layers import Experts

_BYTES_AT_ONCE = 1 << 26  # that a GPU hands to the host


def describe(model: nn.Module, with_experts: bool = True) -> dict[str, object]:
    """By name: each layer's options, and each tensor's shape, dtype and checksum."""
    experts = {name: layer for name, layer in model.named_modules() if isinstance(layer, Experts)}
    left_out = () if with_experts else tuple(f"{name}." for name in experts)
    # These hold for a rank's share as for the whole, so they are compared even without the rest.
    facts: dict[str, object] = {
        f"{name}.{option}".lstrip("."): repr(getattr(layer, option))
        for name, layer in experts.items()
        for option in ("activation", "gated", "clamp")
    }
    for name, layer in model.named_modules():
        if not f"{name}.".startswith(left_out):
            facts[name or "the model"] = f"{type(layer).__name__}({layer.extra_repr()})"
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and not name.startswith(left_out):
            facts[name] = (
                f"{tensor.dtype} {list(tensor.shape)}, checksum {_checksum(name, tensor):08x}"
            )
    return facts


def _checksum(name: str, tensor: Tensor) -> int:
    if tensor.is_meta:
        raise ValueError(f"{name}: is on the meta device; load the weights first")
    total = 0
    for part in tensor.contiguous().view(-1).view(torch.uint8).split(_BYTES_AT_ONCE):
        total = zlib.crc32(part.cpu().numpy().data, total)
    return total
