"""Opening caches that were pickled in the first format, which was their objects' attributes."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

_FIRST_CLASSES = {
    "qmoe.layers._batch": ["Batch"],
    "qmoe.layers._cache": ["KVCache", "LayerCache"],
    "qmoe.layers._paged_cache": ["PagedKVCache", "PagedLayerCache"],
}


class _Attributes:
    """Stands in for the parts of an old cache."""


def register(*caches: type) -> None:
    """Let pickle find the classes under the names that they had."""
    current = {cache.__name__: cache for cache in caches}
    for path, names in _FIRST_CLASSES.items():
        module = sys.modules[path] = ModuleType(path)
        vars(module).update({name: current.get(name, _Attributes) for name in names})


def from_first(state: dict[str, Any]) -> dict[str, Any]:
    """The contents of a cache in format 2."""
    batch, paged = state["_batch"], "_table" in state
    layers = {name: (_paged if paged else _dense)(old) for name, old in state["_layers"].items()}
    own = [
        "_batch",
        "_layers",
        "_recorded_step",
        "_table",
        "_size_given",
        "num_blocks",
        "block_size",
    ]
    return {
        "format": 2,
        "dtype": batch.dtype,
        "rolling": False,
        "capacity": batch.capacity,
        "blocks": (state["num_blocks"], state["block_size"]) if paged else None,
        "size": batch.size,
        "size_given": state.get("_size_given", True),
        "selected": batch.selected,
        "table": state.get("_table"),
        "layers": {name: layer | {"states": {}} for name, layer in layers.items() if layer},
        "attributes": {name: value for name, value in state.items() if name not in own},
        "layer_attributes": {name: _added(old) for name, old in state["_layers"].items()},
    }


def _added(old: Any) -> dict[str, Any]:
    own = "_batch", "_whole", "_tensors", "_known", "_lengths", "_on_card"
    return {name: value for name, value in vars(old).items() if name not in own}


def _paged(old: Any) -> dict[str, Any] | None:
    if old._lengths is None or not old._tensors:
        return None
    store = {"kind": "latent", "window": None, "tokens": old._tensors}
    return {"lengths": old._lengths.tolist(), "store": store}


def _dense(old: Any) -> dict[str, Any] | None:
    if not old._tensors:
        return None
    lengths = old._known if old._on_card is None else old._on_card.tolist()
    tokens = [
        torch.cat([t[row, :, :length].transpose(0, 1) for row, length in enumerate(lengths)])
        for t in old._tensors
    ]
    # Latent attention had one head, and tensors of different widths.
    rotary = len(tokens) == 2 and tokens[0].shape == tokens[1].shape
    tokens = tokens if rotary else [t[:, 0] for t in tokens]
    store = {"kind": "rotary" if rotary else "latent", "window": None, "held": lengths}
    return {"lengths": lengths, "store": store | {"tokens": tokens}}
