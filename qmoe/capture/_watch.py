"""Noticing that a model is no longer the one that was recorded."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qmoe import functional

_CONSTANTS = type(None), bool, int, float, str, bytes, torch.dtype, torch.device
_REGISTRIES = "_parameters", "_buffers", "_modules"
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_REGISTRIES}
_LIBRARIES = {"torch", "einops", "numpy", "qmoe", *sys.stdlib_module_names}
_KNOWN_MODULES = nn.ModuleList, nn.Embedding, nn.LayerNorm, nn.Linear
_KNOWN_PACKAGES = "qmoe.layers.", "qmoe.models."  # not those that talk to other processes
_LARGEST = 4096  # entries; of a larger container, such as a vocabulary, only the length is watched
_DEEPEST = 6  # steps from a module, through containers, objects and functions


class Unwatched:
    """The base of objects that a model may hold, and that change without changing its step."""


def _in_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _tensor_facts(tensors: Sequence[Tensor]) -> list[list[int]]:
    """What moving a tensor's storage, or assigning to its ``.data``, can change."""
    return [
        list(map(fact, tensors)) for fact in (Tensor.data_ptr, Tensor.numel, Tensor.is_contiguous)
    ]


class Watch:
    """All that a step's Python could have read, as far as it can be reached from some `parts`.

    That is modules and their classes, their attributes and what those contain, and the globals and
    closures that their functions name. The values in tensors are left out: a replay reads those.

    Attributes:
        foreign: names something that qmoe did not write, and so cannot vouch for.
    """

    def __init__(self, parts: Sequence[object]) -> None:
        self.foreign: str | None = None
        self._parts, self._seen = parts, dict[int, object]()
        self._tensors: dict[int, tuple[Tensor, str]] = {}
        self._hooks = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._entries: list[tuple[Any, Any, str]] = []  # a mapping, a key, and the mapping's name
        self._contents: list[tuple[Collection[Any], str]] = []
        self._sized: list[tuple[Collection[Any], str]] = []
        self._modules: list[nn.Module] = []
        self._module_names: list[str] = []
        self._readings: list[tuple[Any, str]] = []  # functions whose results are compared
        self._attributes(
            vars(functional), functional.__all__, "functional"
        )  # the layers call these
        for part in parts:
            self._visit(part, getattr(part, "__name__", type(part).__name__), 0)

        self._owners, self._keys = ([entry[i] for entry in self._entries] for i in (0, 1))
        self._containers = [container for container, _ in self._contents]
        self._measured = [container for container, _ in self._sized]
        self._values, self._lengths = list(self._current()), list(map(len, self._measured))
        self._read = [read() for read, _ in self._readings]
        self._tensor_list: list[Tensor] = []
        self._facts = _tensor_facts([])
        self.add_tensors([])

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Watch these too, which a step read from somewhere."""
        for tensor in tensors:
            self._tensors.setdefault(id(tensor), (tensor, "a tensor that the step reads"))
        new = [tensor for tensor, _ in self._tensors.values()][len(self._tensor_list) :]
        self._tensor_list = self._tensor_list + new
        self._facts = list(map(operator.add, self._facts, _tensor_facts(new)))

    def hooked(self) -> bool:
        return any(self._hooks)

    def wants_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(t.requires_grad for t in self._tensor_list)

    # These run at every step, so they leave the looping to map().
    def _current(self) -> Iterator[Any]:
        entries = map(operator.getitem, self._owners, self._keys)
        return chain(entries, map(type, self._modules), chain.from_iterable(self._containers))

    def change(self, parts: Sequence[object]) -> str | None:
        """The name of something that has changed, if anything has."""
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            return "a part of the model"
        if (lengths := list(map(len, self._measured))) != self._lengths:
            return self._sized[_first_difference(lengths, self._lengths)][1]
        try:
            if not all(map(operator.is_, self._current(), self._values)):
                return self._name_of(
                    _first_difference(map(id, self._current()), map(id, self._values))
                )
            if (read := [read() for read, _ in self._readings]) != self._read:
                return self._readings[_first_difference(read, self._read)][1]
            facts = _tensor_facts(self._tensor_list)
        except (KeyError, ValueError, RuntimeError):  # it was deleted, or has no storage any more
            return "an attribute"
        if facts != self._facts:
            which = _first_difference(zip(*facts, strict=True), zip(*self._facts, strict=False))
            return f"the storage of {list(self._tensors.values())[which][1]}"
        return None

    def _name_of(self, index: int) -> str:
        names = [f"{name}.{key}" for _, key, name in self._entries]
        names += [f"the class of {name}" for name in self._module_names]
        return [*names, *(name for items, name in self._contents for _ in items)][index]

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            depth = 0
        elif depth > _DEEPEST or isinstance(value, Unwatched):
            return
        self._seen[id(value)] = value
        for inner, its_name in self._inside(value, name):
            self._visit(inner, its_name, depth + 1)

    def _inside(self, value: Any, name: str) -> Iterable[tuple[Any, str]]:
        """Start to watch one object, and give those that it leads to."""
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                self._tensors[id(value)] = value, name
            return ()
        if isinstance(value, nn.Module):
            return self._module(value, name)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return (value.__func__, name), (value.__self__, name)
        if isinstance(value, staticmethod | classmethod):
            return [(value.__func__, name)]
        if isinstance(value, property):
            return [(value.fget, name)]
        if isinstance(value, functools.partial):
            return [(part, name) for part in (value.func, value.args, value.keywords)]
        if isinstance(value, dict):
            return [*self._container(value.keys(), name), *self._container(value.values(), name)]
        if isinstance(value, list | set | deque):
            return self._container(value, name)
        if isinstance(value, tuple | frozenset):
            return [(item, name) for item in value] if len(value) <= _LARGEST else ()
        return self._object(value, name)

    def _container(self, items: Collection[Any], name: str) -> list[tuple[Any, str]]:
        self._sized.append((items, name))
        if not 0 < len(items) <= _LARGEST:
            return []
        self._contents.append((items, name))
        return [(item, name) for item in items]

    def _attributes(
        self, owner: Mapping[str, Any], keys: Iterable[str], name: str
    ) -> list[tuple[Any, str]]:
        keys = list(keys)
        self._entries += [(owner, key, name) for key in keys]
        return [(owner[key], f"{name}.{key}") for key in keys]

    def _module(self, module: nn.Module, name: str) -> list[tuple[Any, str]]:
        own = vars(module)
        self._hooks += module._forward_hooks, module._forward_pre_hooks
        self._modules.append(module)
        self._module_names.append(name)
        self._sized.append((own, f"the attributes of {name}"))
        found = self._attributes(own, own.keys() - _BOOKKEEPING - set(_REGISTRIES), name)
        if patched := [its_name for value, its_name in found if callable(value)]:
            self.foreign = self.foreign or patched[0]
        for registry in _REGISTRIES:
            self._container(own[registry].values(), f"a member of {name}")
            found += [(member, f"{name}.{key}") for key, member in own[registry].items()]
        return [(type(module), name), *found]

    def _class(self, cls: type) -> list[tuple[Any, str]]:
        name, is_module = cls.__qualname__, issubclass(cls, nn.Module)
        if is_module and not (cls in _KNOWN_MODULES or cls.__module__.startswith(_KNOWN_PACKAGES)):
            self.foreign = self.foreign or name
        found = (
            self._attributes(vars(nn.Module), ["__call__", "_call_impl"], "Module")
            if is_module
            else []
        )
        for base in cls.__mro__:
            if base is not nn.Module and (is_module or not _in_library(base.__module__)):
                members = vars(base)
                self._sized.append((members, base.__qualname__))
                keys = [
                    k for k, v in members.items() if k[:2] != "__" or isinstance(v, FunctionType)
                ]
                found += self._attributes(members, keys, base.__qualname__)
        for member, its_name in found:
            if callable(member) and not _in_library(type(member).__module__):
                self.foreign = self.foreign or its_name
        return found

    def _function(self, function: FunctionType) -> list[tuple[Any, str]]:
        name, scope = function.__qualname__, function.__globals__
        if _in_library(scope.get("__name__")):
            return [(getattr(function, "__wrapped__", None), name)]  # under torch.no_grad, say
        self.foreign = self.foreign or name
        found: list[tuple[Any, str]] = [(function.__defaults__, name)]
        for variable, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            found += self._container(_Slots(cell, ["cell_contents"]), variable)
        for path in _global_paths(function.__code__):
            owner = scope
            for key in path:
                if key not in owner:
                    break
                found += self._attributes(owner, [key], owner.get("__name__", name))
                if not isinstance(owner[key], ModuleType):
                    break
                owner = vars(owner[key])
        return found

    def _object(self, value: Any, name: str) -> list[tuple[Any, str]]:
        if hasattr(type(value), "tobytes"):  # numpy's arrays
            if getattr(value, "size", 0) <= _LARGEST:
                self._readings.append((value.tobytes, name))
            return []
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        namespace = isinstance(value, SimpleNamespace) or package == "argparse"
        if package in _LIBRARIES and package != "qmoe" and not namespace:
            return []
        found: list[tuple[Any, str]] = [(kind, name)]
        if slots := [slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ())]:
            found += self._container(_Slots(value, slots), name)
        if (own := getattr(value, "__dict__", None)) is not None:
            self._sized.append((own, f"the attributes of {name}"))
            found += self._attributes(own, own, name)
        return found


class _Slots(Collection[Any]):
    """Attributes that are in no dict, as a live view."""

    def __init__(self, owner: object, names: Sequence[str]) -> None:
        self._owner, self._names = owner, names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        for name in self._names:
            try:
                yield getattr(self._owner, name)
            except (AttributeError, ValueError):  # not yet assigned
                yield None

    def __contains__(self, item: object) -> bool:
        return any(item is own for own in self)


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


def _first_difference(first: Iterable[Any], second: Iterable[Any]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
