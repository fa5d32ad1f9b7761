"""Between an op's named arguments and the flat list that torch's dispatcher takes."""

import types
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from qmoe.formats import QuantWeight, Scheme, Weight

Written = Annotated[Tensor, "written in place"]

_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    list[Tensor]: "Tensor[]",
    Written: "Tensor({}!)",
    list[Written]: "Tensor({}!)[]",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


class Slot(NamedTuple):
    """One flat argument."""

    name: str
    kind: Any
    optional: bool = False


class _WeightSchema:
    """A weight's codes or floats go by its own name, and the rest by ``<name>_<field>``."""

    def __init__(self, name: str) -> None:
        tensors = "scale", "offset", "row_scale", "order", "input_scale", "input_offset"
        self.slots = [
            Slot(name, Tensor),
            Slot(f"{name}_scheme", str, True),
            Slot(f"{name}_in_features", int, True),
            *(Slot(f"{name}_{field}", Tensor, True) for field in tensors),
        ]

    def flatten(self, w: Weight) -> list[Any]:
        if not isinstance(w, QuantWeight):
            return [w, *[None] * 8]
        tensors = w.scale, w.offset, w.row_scale, w.order, w.input_scale, w.input_offset
        return [w.codes, w.scheme.name, w.in_features, *tensors]

    def take(self, flat: Iterator[Any]) -> Weight:
        codes, scheme, k, scale, offset, *others = [next(flat) for _ in self.slots]
        if scheme is None:
            return codes
        return QuantWeight(codes, scale, offset, Scheme.parse(scheme), k, *others)


class Schema:
    """The flat form of a NamedTuple, whose fields may be weights and further NamedTuples."""

    def __init__(self, record: Any, prefix: str = "") -> None:
        self.record = record
        self.slots: list[Slot] = []
        self._parts: list[Schema | _WeightSchema | None] = []
        for field, kind in typing.get_type_hints(record, include_extras=True).items():
            name = prefix + field
            part: Schema | _WeightSchema | None = None
            if kind == Weight:
                part = _WeightSchema(name)
            elif hasattr(kind, "_fields"):
                part = Schema(kind, f"{name}_")
            elif isinstance(kind, types.UnionType):
                (present,) = set(typing.get_args(kind)) - {types.NoneType}
                self.slots.append(Slot(name, present, optional=True))
            else:
                self.slots.append(Slot(name, kind))
            self.slots += part.slots if part else []
            self._parts.append(part)

    def __str__(self) -> str:
        """In torch's schema language."""
        return ", ".join(
            f"{_TYPES[kind].format(f'a{i}')}{'?' * optional} {name}"
            for i, (name, kind, optional) in enumerate(self.slots)
        )

    @property
    def written(self) -> list[str]:
        """The names of the fields that are changed in place."""
        return [name for name, kind, _ in self.slots if kind in (Written, list[Written])]

    def flatten(self, record: Any) -> list[Any]:
        flat = []
        for part, value in zip(self._parts, record, strict=True):
            if part is None:
                flat.append(value)
            else:
                flat.extend(part.flatten(value))
        return flat

    def unflatten(self, flat: Sequence[Any]) -> Any:
        return self.take(iter(flat))

    def take(self, flat: Iterator[Any]) -> Any:
        return self.record._make([part.take(flat) if part else next(flat) for part in self._parts])

    def needs_conversion(self, flat: Sequence[Any]) -> bool:
        """Whether the dispatcher would change a scalar's type, as from an int to a float."""
        return any(
            kind in (bool, int, float)
            and type(value) is not kind
            and (value is not None or not optional)
            for (_, kind, optional), value in zip(self.slots, flat, strict=True)
        )
