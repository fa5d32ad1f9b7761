"""The signature of an eager call: all that an op's checks and its kernel's struct depend on.

It is read afresh at every call, so nothing that ``.data =`` or ``resize_`` can change goes stale.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.nn import Parameter

from qmoe.formats import Scheme
from qmoe.kernels import backend_choice, recording

_SCALARS = frozenset({bool, int, float, str, torch.dtype})


def is_observed() -> bool:
    """Whether a mode, transform, tracer, profiler or tape expects ops in torch's dispatcher."""
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _profiler_enabled()
        or forward_ad._current_level >= 0
        or recording.get() is not None
    )


def wants_gradient(flat: Iterable[Any]) -> bool:
    """Whether autograd must see this call, and no tensor subclass has a say in it."""
    tensors = [value for value in flat if value is not None and isinstance(value, Tensor)]
    plain = all(type(tensor) in (Tensor, Parameter) for tensor in tensors)
    return plain and is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def signature_of(arguments: Iterable[Any]) -> tuple[tuple[Any, ...], list[int]] | None:
    """The signature and the tensors' addresses; None if a tensor is more than plain memory."""
    signature: list[Any] = [backend_choice()]
    addresses: list[int] = []
    try:
        plain = _describe(arguments, signature, addresses, is_grad_enabled())
    except RuntimeError:  # a sparse or nested tensor, say, which has no address or no shape
        return None
    return (tuple(signature), addresses) if plain else None


def _describe(
    values: Iterable[Any], signature: list[Any], addresses: list[int], autograd: bool
) -> bool:
    for value in values:
        if value is None:
            signature.append(None)
        elif (kind := type(value)) is Parameter or kind is Tensor:
            address = value.data_ptr()  # 0 if it is empty, on the meta device, or freed
            if not address or (autograd and value.requires_grad) or value.is_neg():
                return False
            addresses.append(address)
            device, strides = value.is_cpu or value.device, value.is_contiguous() or value.stride()
            signature += (value.shape, value.dtype, device, strides)
        elif kind in _SCALARS:
            signature += (kind, value)  # since 2 == 2.0, and only one of them may pass
        elif kind is Scheme:
            signature.append(value.name)
        elif kind is list or isinstance(value, tuple):
            signature += (kind, len(value))
            if not _describe(value, signature, addresses, autograd):
                return False
        else:
            return False
    return True
