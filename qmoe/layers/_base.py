"""What the quantized layers share: parameters that no cast may damage."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import FLOATS, check
from qmoe.formats import CODINGS, TENSORS, QuantWeight, Scheme, map_tensors, tensor_specs


def frozen(tensor: Tensor | None) -> nn.Parameter | None:
    """A parameter without gradient. One that is a parameter already is kept, and so stays tied."""
    if tensor is None or isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor, requires_grad=False)


def as_parameters(weight: QuantWeight) -> QuantWeight:
    """A weight whose tensors will be the very parameters of every layer made from it."""
    return map_tensors(weight, lambda tensor: nn.Parameter(tensor, requires_grad=False))


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return tensor.detach().to(dtype=dtype, memory_format=torch.contiguous_format, copy=True)


def copy_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else copy_of(bias)


def check_bias(name: str, bias: Tensor | None, weight: Tensor, shape: tuple[int, ...]) -> None:
    """Check the bias for a weight ``[..., N, K]``. Either may still wait on the meta device."""
    device = weight.device
    if isinstance(bias, Tensor) and (bias.is_meta or weight.is_meta):
        device = bias.device
    check(name, bias, shape[:-1], (*FLOATS, torch.float64), device)


def check_quant_weight(
    name: str, weight: QuantWeight, *dimensions: str, max_parts: int = 1
) -> tuple[int, ...]:
    """Check that a weight has these dimensions and its scheme's tensors, and return its shape.

    Args:
        max_parts: how many parts of the rows may each have an input order and scale of their own.
    """
    if not isinstance(weight, QuantWeight):
        raise TypeError(
            f"{name}: expected a QuantWeight, got {type(weight).__name__}; from_float takes floats"
        )
    codes, scheme, k = weight.codes, weight.scheme, weight.in_features
    if not isinstance(scheme, Scheme):
        raise TypeError(f"{name}.scheme: expected a Scheme, as from Scheme.parse, got {scheme!r}")
    if not isinstance(codes, Tensor):
        raise TypeError(f"{name}.codes: expected a tensor, got {type(codes).__name__}")
    if not isinstance(k, int) or k < 1:
        raise ValueError(f"{name}.in_features: expected a positive int, got {k!r}")
    shape = *codes.shape[:-1], k
    if len(shape) != len(dimensions):
        raise ValueError(f"{name}: expected shape [{', '.join(dimensions)}], got {list(shape)}")

    *stack, n, _ = shape
    input_map = weight.order if scheme.ordered else weight.input_scale
    split = getattr(input_map, "shape", ())[-2:-1] == (max_parts,) and n % max_parts == 0
    specs = tensor_specs(scheme, n, k, max_parts if split else 1)
    if codes.dtype == torch.int32 and CODINGS[scheme.weights].word_element and k % 8 == 0:
        specs["codes"] = (n, k // 8), torch.int32  # Ascend's words
    for field in TENSORS:
        tensor = getattr(weight, field)
        if (tensor is not None) != (field in specs):
            wanted = "a tensor" if tensor is None else "None"
            raise ValueError(f"{name}.{field}: expected {wanted} with the scheme {scheme}")
        if tensor is not None:
            size, dtype = specs[field]
            dtypes: tuple[torch.dtype, ...] = (dtype,)
            if field == "offset" or (field == "scale" and dtype in FLOATS):
                dtypes = (*FLOATS, torch.int8) if field == "offset" else FLOATS
            check(f"{name}.{field}", tensor, (*stack, *size), dtypes, codes.device)
    return shape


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
    """A layer with one quantized weight, ``(weight + antiquant_offset) * antiquant_scale``."""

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

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Make the weight and any bias zero, as they are in a new layer."""
        weight = self._stored_weight()
        row = QuantWeight.zeros((1, weight.in_features), weight.scheme, "cpu")
        for field in TENSORS:
            tensor, new = getattr(weight, field), getattr(row, field)
            if tensor is None:
                continue
            if field == "offset" or (field == "codes" and tensor.dtype != new.dtype):
                tensor.zero_()  # Ascend's words and offsets, which the scheme does not describe
            else:
                tensor.copy_(new[0, 0] if field == "scale" else new[0])
        if (bias := self._parameters.get("bias")) is not None:
            bias.zero_()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own, given = self.antiquant_offset, state_dict.get(f"{prefix}antiquant_offset")
        if own is not None and own.dtype == torch.int8 and getattr(given, "dtype", None) in FLOATS:
            own.data = own.to(given.dtype)  # they may be fractions
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def scheme(self) -> Scheme | None:
        """How the weight and the activations are coded."""
        return self._scheme

    @property
    def quant_weight(self) -> QuantWeight:
        """The parameters, not copies of them, as `qmoe.functional` takes them."""
        return self._stored_weight()

    def _stored_weight(self) -> QuantWeight:
        own: Any = self._parameters
        return QuantWeight(
            own["weight"],
            own["antiquant_scale"],
            own["antiquant_offset"],
            self._scheme,
            self._width,
            own["row_scale"],
            own["order"],
            own["input_scale"],
            own["input_offset"],
        )
