"""Keeping a saved folder readable when its model's config is saved over it.

A model's config does not say how its packed weights are stored, since that is decided on saving.
"""

import json
import weakref
from pathlib import Path
from typing import Any

from qmoe.checkpoint import CONFIG, GUARD_KEY, read_json

_STORAGE_KEYS = ("qmoe", "quantization_config", GUARD_KEY)
# By their ids, since configs compare by value.
_PACKED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_as_packed(config: Any) -> None:
    _PACKED[id(config)] = config


def kept_config(config: Any, path: Path) -> str | None:
    """The JSON of a packed model's config, with what the file at `path` says of its weights.

    None unless that is the config.json of a folder that qmoe wrote.
    """
    if id(config) not in _PACKED or path.name != CONFIG or not path.is_file():
        return None
    if "qmoe" not in (old := read_json(path)):
        return None
    new = json.loads(config.to_json_string())
    for ours, theirs in (new, old), (new.get("text_config") or {}, old.get("text_config") or {}):
        for key in _STORAGE_KEYS:
            ours.pop(key, None)
        ours |= {key: theirs[key] for key in _STORAGE_KEYS if key in theirs}
    return json.dumps(new, indent=2, sort_keys=True) + "\n"
