"""A module's parameters and children: reading them quickly, and resetting them."""

from typing import Any

from torch import nn


class _Member:
    """Declares a name that nn.Module would find only in ``__getattr__``, at four times the cost.

    It has no ``__set__``, so assigning works as usual, and a parametrization or a plain attribute
    of that name comes first. Whatever it does not find is left to ``__getattr__``.
    """

    def __init__(self, registry: str) -> None:
        self._registry = registry

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        members = getattr(module, self._registry)
        if self._name in members:
            return members[self._name]
        raise AttributeError(self._name)


def parameter() -> Any:
    """In a class body, ``weight: nn.Parameter = parameter()`` makes ``self.weight`` cheap."""
    return _Member("_parameters")


def submodule() -> Any:
    """As `parameter`, for a child."""
    return _Member("_modules")


def reset_submodules(module: nn.Module) -> None:
    """Call `reset_parameters` on everything inside `module` that has it."""
    part: Any
    for part in module.modules():
        if part is not module and hasattr(part, "reset_parameters"):
            part.reset_parameters()
