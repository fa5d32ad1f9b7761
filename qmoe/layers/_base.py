"""What the quantized layers share: parameters that no cast may damage."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS
from qmoe.formats import TENSORS, QuantWeight, Scheme, map_tensors


def frozen(tensor: Tensor | None) -> nn.Parameter | None:
    """A parameter without gradient. One that is a parameter already is kept, and so stays tied."""
    if tensor is None or isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=False)


def as_parameters(weight: QuantWeight) -> QuantWeight:
    """A weight that every layer built around it will share."""
    return map_tensors(weight, lambda tensor: nn.Parameter(tensor, requires_grad=False))


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.detach().to(dtype=dtype, memory_format=torch.contiguous_format, copy=True)


def _survives_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether codes or scales of type `source` keep their meaning when copied into `target`."""
    return source == target or (target == torch.float32 and source in (torch.half, torch.bfloat16))


class ExactModule(nn.Module):
    """A module whose `_exact` parameters follow `.to(device)` but keep their dtype."""

    _exact: ClassVar[tuple[str, ...]] = ()

    def _exact_parameters(self) -> dict[str, Tensor]:
        return {name: p for name in self._exact if (p := self._parameters.get(name)) is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        exact = [t for p in self._exact_parameters().values() for t in (p, p.grad)]

        def convert(tensor: Tensor) -> Tensor:
            if any(tensor is t for t in exact):
                probe = fn(tensor.new_empty(0))
                if probe.dtype != tensor.dtype:
                    return tensor.detach().to(probe.device)
            return fn(tensor)

        return super()._apply(convert, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        refused = [
            f"{prefix}{name}: expected dtype {p.dtype}, got {given.dtype}; a cast would change it"
            for name, p in self._exact_parameters().items()
            if isinstance(given := state_dict.get(prefix + name), Tensor)
            and not _survives_cast(given.dtype, p.dtype)
        ]
        if refused:
            args[-1].extend(refused)  # error_msgs, which load_state_dict raises together
        else:
            super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class QuantModule(ExactModule):
    """A layer around one quantized weight, ``(weight + antiquant_offset) * antiquant_scale``."""

    _exact: ClassVar[tuple[str, ...]] = (
        "weight",
        "antiquant_scale",
        "antiquant_offset",
        *TENSORS[3:],
    )

    weight: nn.Parameter
    antiquant_scale: nn.Parameter
    antiquant_offset: nn.Parameter | None

    def _set_weight(self, weight: QuantWeight) -> None:
        self._scheme, self._width = weight.scheme, weight.in_features
        for name, field in zip(QuantModule._exact, TENSORS, strict=True):
            self.register_parameter(name, frozen(getattr(weight, field)))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own, given = self.antiquant_offset, state_dict.get(f"{prefix}antiquant_offset")
        if own is not None and own.dtype == torch.int8 and getattr(given, "dtype", None) in FLOATS:
            own.data = own.to(given.dtype)  # they may be fractions
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def scheme(self) -> Scheme | None:
        return self._scheme

    @property
    def quant_weight(self) -> QuantWeight:
        """The parameters, not copies of them, as `qmoe.functional` takes them."""
        return self._stored_weight()

    def _stored_weight(self) -> QuantWeight:
        own: Any = self._parameters  # nn.Module's attribute lookup would cost 3 microseconds
        first = own["weight"], own["antiquant_scale"], own["antiquant_offset"]
        rest = own["row_scale"], own["order"], own["input_scale"], own["input_offset"]
        return QuantWeight(*first, self._scheme, self._width, *rest)
