"""Which of a folder's files make up a checkpoint. A repository on the hub is read the same way."""

import os
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._source import CONFIG, GENERATION_CONFIG, parse_json, read_bytes, read_json
from qmoe.checkpoint._staging import files_aside
from qmoe.checkpoint._tensors import name_some

Listing = Mapping[str, Path]  # files by their names in the checkpoint, which may have a slash

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

_SLIM = "quant_model_weight*.safetensors"
# msModelSlim's files, then transformers' in its order of preference. One of these is the model.
WEIGHT_ENTRIES = (f"{_SLIM}.index.json", _SLIM, SINGLE, INDEX)
_TEMPLATES = "additional_chat_templates"
_TOKENIZER = (
    *(TOKENIZER_CONFIG, "added_tokens.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tiktoken.model", "*.tiktoken"),
    *("tokenizer.model", "tokenizer.model.v*", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", f"{_TEMPLATES}/*.jinja"),
)
_PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")


class WeightFiles(NamedTuple):
    """The names of the safetensors files, and if there is an index its name and `weight_map`."""

    shards: list[str]
    index_name: str | None = None
    places: Mapping[str, str] = {}


def listing_of(folder: Path) -> Listing:
    """It includes the files that a save had set aside when it was killed."""
    paths = *folder.iterdir(), *folder.glob(f"{_TEMPLATES}/*")
    found = {path.relative_to(folder).as_posix(): path for path in paths if os.path.isfile(path)}
    return found | files_aside(folder)


def matching(names: Iterable[str], *patterns: str) -> list[str]:
    """The names that fit a shell-style pattern, in which a star stops at a slash."""
    return sorted(
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    )


def tokenizer_names(names: Iterable[str]) -> list[str]:
    """Those that transformers would take for a part of the tokenizer."""
    return matching(names, *_TOKENIZER)


def side_files(files: Listing) -> dict[str, bytes]:
    """What travels with the weights from the checkpoint that is loaded to the one that is saved."""
    names = *matching(files, CONFIG, GENERATION_CONFIG), *tokenizer_names(files)
    found = {name: read_bytes(files[name]) for name in names}
    # qmoe never runs a tokenizer's own code, but those who read the saved folder may need it.
    modules = _tokenizer_modules(found.get(TOKENIZER_CONFIG, b"{}"))
    while modules:
        if (name := f"{modules.pop()}.py") in files and name not in found:
            found[name] = read_bytes(files[name])
            modules += map(bytes.decode, re.findall(rb"(?m)^\s*from \.(\w+) import", found[name]))
    return found


def processor_files(files: Listing) -> dict[str, bytes]:
    """What prepares the images, video or sound of a multimodal model."""
    return {name: read_bytes(files[name]) for name in matching(files, *_PROCESSOR)}


def _tokenizer_modules(config: bytes) -> list[str]:
    try:
        classes = parse_json(config, TOKENIZER_CONFIG).get("auto_map")
    except ValueError:
        return []  # the weights load all the same, and whatever needs the tokenizer will say so
    return re.findall(r"'(\w+)\.\w+'", repr(classes))


def weight_files(files: Listing, config: Json, origin: object) -> WeightFiles:
    """The files that hold the tensors. Failing the usual names, a lone other one will do."""
    if named := config.get("transformers_weights"):
        if not str(named).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(f"{CONFIG}: transformers_weights is {named!r}, not safetensors")
        return _entry(files, _inside(named, CONFIG), origin)
    for pattern in (*WEIGHT_ENTRIES, "*.safetensors.index.json", "*.safetensors"):
        if len(found := matching(files, pattern)) == 1:
            return _entry(files, found[0], origin)
    if found:
        raise FileNotFoundError(f"{origin}: has {name_some(found)}, but no {INDEX} that lists them")
    if pickles := matching(files, "*.bin", "*.pt", "*.pth", "*.ckpt"):
        raise FileNotFoundError(
            f"{origin}: has its weights in pickles ({name_some(pickles)}), which can run code; "
            "only safetensors are read, so convert them"
        )
    raise FileNotFoundError(f"{origin}: has no {SINGLE} or {INDEX}; only safetensors are read")


def _entry(files: Listing, name: str, origin: object) -> WeightFiles:
    if not name.endswith(".json"):
        return WeightFiles([name])
    if name not in files:
        raise FileNotFoundError(f"{origin}: has no {name}")
    places = read_json(files[name]).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{files[name]}: expected a weight_map that names files beside it")
    shards = {shard: _inside(shard, files[name]) for shard in set(map(str, places.values()))}
    places = {tensor: shards[str(shard)] for tensor, shard in places.items()}
    return WeightFiles(sorted(set(shards.values())), name, places)


def _inside(name: str, origin: object) -> str:
    path = PureWindowsPath(name)  # which knows both kinds of separator
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{origin}: expected names of files beside it or below, got {name!r}")
    return PurePosixPath(name).as_posix()
