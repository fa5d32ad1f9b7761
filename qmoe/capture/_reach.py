"""All that a step's Python could read, as far as it can be reached from a model."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qmoe import functional

CONSTANTS = type(None), bool, int, float, str, torch.dtype, torch.device

_REGISTRIES = "_parameters", "_buffers", "_modules"
_BOOKKEEPING = frozenset(vars(nn.Module()))
_LIBRARIES = {"torch", "einops", "numpy", "qmoe", *sys.stdlib_module_names}
_KNOWN_MODULES = nn.ModuleList, nn.Embedding, nn.LayerNorm, nn.Linear
_KNOWN_PACKAGES = "qmoe.layers.", "qmoe.models."  # not those that talk to other processes
_HOLDERS = SimpleNamespace, ChainMap, UserDict, UserList  # a library's, but of a user's values
_LARGEST = 4096  # entries; of a larger container, such as a vocabulary, only the length counts
_DEEPEST = 6  # steps from a module, through containers, objects and functions

Found = list[tuple[Any, str]]  # objects, and what to call them


class Unwatched:
    """The base of objects that a model may hold, and that change without changing its step."""


class View(NamedTuple):
    """Some objects, as they are whenever `items` is iterated; perhaps a `mapping`'s values."""

    items: Iterable[Any]
    name: str
    mapping: Mapping[str, Any] | None = None


class _Live:
    """A view of what no container holds, such as slots."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # a slot or a cell that is not yet assigned
        return None


def _current(variable: ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


class Reach:
    """A walk from some `parts` through modules, classes, attributes, containers and functions.

    Of a function it follows the closure and the globals that it names. It stops at libraries.

    Args:
        trusted: further packages or subpackages, whose code is taken like qmoe's own.

    Attributes:
        objects: all that it met, by id, with their names.
        foreign: names something that qmoe did not write, and so cannot vouch for.
    """

    def __init__(self, parts: Sequence[object], trusted: Sequence[str] = ()) -> None:
        self._trusted = tuple(f"{package}." for package in trusted)
        self.views: list[View] = []
        self.objects: dict[int, tuple[Any, str]] = {}
        self.hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self.foreign: str | None = None
        self._depths: dict[int, int] = {}
        self._leads: dict[int, Found] = {}
        self._mapping(vars(functional), "functional")  # which the layers call
        self._mapping(vars(nn.Module), "Module")
        for part in parts:
            self._visit(part, part.__name__ if isinstance(part, type) else type(part).__name__, 0)

    def _is_trusted(self, value: object) -> bool:
        return f"{getattr(value, '__module__', None)}.".startswith(self._trusted)

    def _in_library(self, module_name: object) -> bool:
        return _package(module_name) in _LIBRARIES or f"{module_name}.".startswith(self._trusted)

    def _visit(self, value: Any, name: str, depth: int) -> None:
        """An object is visited again if a shorter way leads to it, since more is then in reach."""
        key, depth = id(value), 0 if isinstance(value, nn.Module) else depth
        if isinstance(value, CONSTANTS) or self._depths.get(key, depth + 1) <= depth:
            return
        self._depths[key] = depth
        self.objects.setdefault(key, (value, name))
        if depth <= _DEEPEST and not isinstance(value, ModuleType | Unwatched):
            if key not in self._leads:
                self._leads[key] = self._inside(value, name)
            for inner, its_name in self._leads[key]:
                self._visit(inner, its_name, depth + 1)

    def _inside(self, value: Any, name: str) -> Found:
        """Add the views of one object, and give those that it leads to."""
        if isinstance(value, nn.Module):
            return self._module(value, name)
        if isinstance(value, Tensor):
            return self._mapping(vars(value), name) if vars(value) else []
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return [(value.__func__, name), (value.__self__, name)]
        if isinstance(value, staticmethod | classmethod):
            return [(value.__func__, name)]
        if isinstance(value, property):
            return [(value.fget, name)]
        if isinstance(value, functools.partial):
            return [(part, name) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, ContextVar):
            return self._live(functools.partial(_current, value), name)
        if isinstance(value, threading.local):  # whose `vars` depend on who asks
            return self._live(lambda: vars(value).values(), name)
        return self._items(value, name) + self._object(value, name)

    def _items(self, value: Any, name: str) -> Found:
        if isinstance(value, dict | MappingProxyType):
            return self._container(value.keys(), name) + self._container(value.values(), name)
        if isinstance(value, list | set | deque):
            return self._container(value, name)
        if isinstance(value, tuple | frozenset) and len(value) <= _LARGEST:
            return [(item, name) for item in value]
        return []

    def _container(self, items: Collection[Any], name: str) -> Found:
        if len(items) > _LARGEST:
            return self._live(lambda: [len(items)], name)
        self.views.append(View(items, name))
        return [(item, name) for item in items]

    def _live(self, read: Callable[[], Iterable[Any]], name: str) -> Found:
        self.views.append(View(_Live(read), name))
        return [(item, name) for item in read()]

    def _mapping(self, mapping: Mapping[str, Any], name: str, skip: Collection[str] = ()) -> Found:
        self.views.append(View(mapping.values(), name, mapping))
        return [(value, f"{name}.{key}") for key, value in mapping.items() if key not in skip]

    def _module(self, module: nn.Module, name: str) -> Found:
        own = vars(module)
        self.hooks += module._forward_hooks, module._forward_pre_hooks
        found = self._mapping(own, name, skip=_BOOKKEEPING)
        # A trusted layer may hold a function of torch as its activation.
        patched = [its_name for value, its_name in found if callable(value)]
        if patched and ("forward" in own or not self._is_trusted(type(module))):
            self.foreign = self.foreign or patched[0]
        for registry in _REGISTRIES:
            found += self._mapping(own[registry], name)
        return [(type(module), name), *found]

    def _class(self, cls: type) -> Found:
        is_module, found = issubclass(cls, nn.Module), []
        known = cls in _KNOWN_MODULES or cls.__module__.startswith(_KNOWN_PACKAGES)
        if is_module and not (known or self._is_trusted(cls)):
            self.foreign = self.foreign or cls.__qualname__
        if is_module and self._is_trusted(cls) and ".modeling_" in cls.__module__:
            found += self._helpers(sys.modules[cls.__module__])
        for base in cls.__mro__:
            watched = is_module or not self._in_library(base.__module__)
            if watched and base not in (nn.Module, object):
                members = vars(base)
                special = [k for k in members if k[:2] == "__" and not callable(members[k])]
                found += self._mapping(members, base.__qualname__, skip=special)
        for member, name in found:
            if callable(member) and not self._in_library(type(member).__module__):
                self.foreign = self.foreign or name
        return found

    def _helpers(self, source: ModuleType) -> Found:
        """The functions in a trusted model's file, which users replace to change what it does."""
        if id(source) in self.objects:
            return []
        self.objects[id(source)] = source, source.__name__
        skip = {k for k, v in vars(source).items() if isinstance(v, type) or not callable(v)}
        return self._mapping(vars(source), source.__name__, skip=skip)

    def _function(self, function: FunctionType) -> Found:
        name, scope = function.__qualname__, function.__globals__
        if self._in_library(scope.get("__name__")):
            return [(getattr(function, "__wrapped__", None), name)]  # under torch.no_grad, say
        self.foreign = self.foreign or name
        found = self._slots(function, ["__code__", "__defaults__", "__kwdefaults__"], name)
        found += self._mapping(vars(function), name)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in cells:
            found += self._slots(cell, ["cell_contents"], variable)
        for path in _global_paths(function.__code__):
            owner = scope
            for key in path:
                if key not in owner:
                    break
                found += self._live(functools.partial(map, owner.get, [key]), key)
                if not isinstance(owner[key], ModuleType):
                    break
                owner = vars(owner[key])
        return found

    def _slots(self, owner: object, slots: Sequence[str], name: str) -> Found:
        return self._live(lambda: [_attribute(owner, slot) for slot in slots], name)

    def _object(self, value: Any, name: str) -> Found:
        kind = type(value)
        if hasattr(kind, "tobytes"):  # numpy's arrays
            if getattr(value, "size", 0) <= _LARGEST:
                self.views.append(View(_Live(lambda: [value.tobytes()]), name))
            return []
        package = _package(kind.__module__)
        namespace = isinstance(value, _HOLDERS) or package == "argparse"
        if package in _LIBRARIES and package != "qmoe" and not namespace:
            return []
        found: Found = [(kind, name)]
        if slots := [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]:
            found += self._slots(value, slots, name)
        return found + (self._mapping(vars(value), name) if hasattr(value, "__dict__") else [])


def is_ours(module: nn.Module) -> bool:
    """Whether all its code is qmoe's own, the ops included, or that of a few layers of torch."""
    ops = [op for op in vars(functional).values() if callable(op)]
    return Reach([module, *ops]).foreign is None


def _global_paths(code: CodeType) -> set[tuple[str, ...]]:
    """The globals that some code loads, each with the attributes that it then takes."""
    paths: list[list[str]] = []
    following = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            following = True
        elif following and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            following = False
    nested = (_global_paths(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return set(map(tuple, paths)).union(*nested)
