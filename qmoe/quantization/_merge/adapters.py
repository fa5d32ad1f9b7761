"""Finding a model's adapters: qmoe's, and PEFT's, which are known by their interface."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qmoe.layers import LoRA, LoRAExperts, QuantModule


class Update(NamedTuple):
    """``scaling * b @ a``, for the rows of a matrix from `start` on. Experts have a leading E."""

    matrix: str
    a: Tensor
    b: Tensor
    scaling: float
    start: int = 0


class Adapted(NamedTuple):
    """A layer with adapters.

    Attributes:
        places: the parents that hold `wrapper`, and its name in each.
        base: the layer without them.
        updates: None for PEFT's adapters on a float layer, which PEFT itself can add.
    """

    name: str
    places: list[tuple[nn.Module, str]]
    wrapper: Any
    base: Any
    updates: list[Update] | None

    @property
    def is_packed(self) -> bool:
        return any(isinstance(part, QuantModule) for part in self.base.modules())

    def put(self, layer: nn.Module) -> None:
        for parent, key in self.places:
            setattr(parent, key, layer)

    def nested(self) -> list[Any]:
        """PEFT's wrappers, outermost first. It has one for each adapted matrix of the experts."""
        return [part for part in self.wrapper.modules() if _is_tuner(part)]


def find_adapters(root: nn.Module) -> list[Adapted]:
    """In the model's order. Raises, naming the layer, if one cannot be merged."""
    if _is_wrapper(root):
        raise ValueError("module: expected a model around the adapter, such as an nn.Sequential")
    found: dict[nn.Module, Adapted] = {}
    for name, parent, key, wrapper in _wrappers(root, ""):
        if wrapper not in found:
            found[wrapper] = _adapted(name, wrapper)
        found[wrapper].places.append((parent, key))
    if not found:
        raise ValueError("module: has no LoRA adapters to merge")
    uses = Counter(layer for _, layer in root.named_modules(remove_duplicate=False))
    for layer in found.values():
        shared = uses[layer.base] > uses[layer.wrapper]
        if reason := "it is also used without this adapter" if shared else _objection(layer):
            raise ValueError(f"{layer.name}: cannot be merged, since {reason}")
    return list(found.values())


def _is_tuner(layer: nn.Module) -> bool:
    """Whether it is PEFT's and adds to a layer, unlike the copies that `modules_to_save` makes."""
    return hasattr(type(layer), "get_base_layer")


def _is_wrapper(layer: nn.Module) -> bool:
    kind = type(layer)
    from_peft = any(base.__module__.startswith("peft.") for base in kind.__mro__)
    wraps = _is_tuner(layer) or hasattr(kind, "unload_and_optionally_merge_module")
    return isinstance(layer, LoRA) or (from_peft and wraps)


def _wrappers(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, nn.Module]]:
    for key, child in parent._modules.items():
        if child is not None and _is_wrapper(child):
            yield prefix + key, parent, key, child
        elif child is not None:
            yield from _wrappers(child, f"{prefix}{key}.")


def _adapted(name: str, wrapper: Any) -> Adapted:
    if isinstance(wrapper, LoRA):
        return Adapted(name, [], wrapper, wrapper.base, list(_own_updates(wrapper)))
    if hasattr(type(wrapper), "low_rank_updates"):
        layer = Adapted(name, [], wrapper, wrapper.get_base_layer(), None)
        updates = [Update(*u) for part in layer.nested() for u in part.low_rank_updates()]
        return layer._replace(updates=updates)
    base = wrapper.get_base_layer() if _is_tuner(wrapper) else wrapper.original_module
    return Adapted(name, [], wrapper, base, None)


def _own_updates(adapter: Any) -> Iterator[Update]:
    scaling = adapter.alpha / adapter.rank
    if not isinstance(adapter, LoRAExperts):
        yield Update("weight", adapter.lora_A, adapter.lora_B, scaling)
        return
    for matrix in adapter.base.projections:
        if factors := adapter._factors(matrix):
            a, b, start = factors
            yield Update(matrix, a, b, scaling, start)


def added_biases(layer: Adapted) -> list[Tensor]:
    """What PEFT's ``lora_bias=True`` adds to the outputs."""
    return [
        part.scaling[name] * b.bias
        for part in layer.nested()
        for name, b in part.lora_B.items()
        if name in part.active_adapters and b.bias is not None
    ]


def idle_adapters(layers: list[Adapted]) -> list[str]:
    """The names of PEFT's adapters that are loaded but do not act."""
    parts = [part for layer in layers for part in layer.nested()]
    return sorted({n for p in parts for n in getattr(p, "r", ()) if n not in p.active_adapters})


def _objection(layer: Adapted) -> str | None:
    parameters = list(layer.wrapper.parameters())
    if any(p.is_meta for p in parameters):
        return "it is on the meta device"
    if any(_is_wrapper(part) for part in layer.base.modules()):
        return "it holds another layer with adapters"
    if any(part.disable_adapters for part in layer.nested()):
        return "its adapters are disabled"
    if layer.updates is None:
        return None
    if not all(u.a.isfinite().all() and u.b.isfinite().all() for u in layer.updates):
        return "its adapter holds NaN or infinity"
    if added_biases(layer) and getattr(layer.base, "bias", None) is None:
        return "it has no bias to take that of lora_bias=True"
    for part in layer.base.modules():
        if isinstance(part, QuantModule) and (not part.scheme or part.weight.dtype == torch.int32):
            return "its weight is in Ascend's layout; build it with a scheme"
    return None
