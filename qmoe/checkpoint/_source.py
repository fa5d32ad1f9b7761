"""Finding a checkpoint: a folder, or a model on huggingface.co."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qmoe._runtime.aliases import Json, PathLike

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# What travels with the weights from the checkpoint that was loaded to the one that is saved.
SIDE_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# Where some formats keep their options, and the method that each file implies.
QUANTIZATION_FILES = {
    "quant_model_description*.json": "msmodelslim",
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
}
LARGEST_JSON = 10**8  # bytes, as for a safetensors header


def find_folder(source: PathLike, check_config: Callable[[Path], object]) -> Path:
    """The folder that holds `source`, which is downloaded if it is a name and not a path.

    Args:
        check_config: gets the folder while it has only config.json, and may refuse the download.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise FileNotFoundError(f"{source}: not a model folder, since it has no {CONFIG}")
        return path
    if path.exists():
        raise NotADirectoryError(f"{source}: expected a model's folder, not a file")
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        raise FileNotFoundError(f"{source}: no such folder, and not a name like 'owner/model'")
    return _download(source, check_config)


def _download(name: str, check_config: Callable[[Path], object]) -> Path:
    try:
        from huggingface_hub import hf_hub_download, snapshot_download
    except ImportError as error:
        raise ImportError(
            f"{name}: no such folder, and downloading a model needs qmoe's hf extra"
        ) from error
    try:
        config = hf_hub_download(name, CONFIG)
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(
            f"{name}: no such folder, and it could not be fetched from huggingface.co ({reason})"
        ) from error
    check_config(Path(config).parent)
    weights = [f"{stem}*.safetensors*" for stem in ("model", "quant_model_weight", "gptq_model")]
    wanted = [*SIDE_FILES, *QUANTIZATION_FILES, *weights]
    return Path(snapshot_download(name, allow_patterns=wanted))


def refuse_lfs_pointer(path: Path) -> None:
    """A clone without Git LFS has small text files in place of the large ones."""
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise ValueError(f"{path}: is a Git LFS pointer, not the file; run 'git lfs pull'")


def read_json(path: Path) -> Json:
    """The JSON object in a file, whose size is checked first."""
    if (size := path.stat().st_size) > LARGEST_JSON:
        raise ValueError(f"{path}: has {size:,} bytes, and the limit is {LARGEST_JSON:,}")
    refuse_lfs_pointer(path)
    return parse_json(path.read_bytes(), path)


def parse_json(text: str | bytes, origin: object) -> Json:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without the BOM that an editor leaves."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin}: not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ValueError(f"{origin}: expected a JSON object, got {type(value).__name__}")
    return value


def check_format_version(record: Any, newest: int, origin: object) -> None:
    """Refuse a record whose `format_version` this release does not know."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int) or not 1 <= version <= newest:
        raise ValueError(
            f"{origin}: has format version {version!r}, and this qmoe reads up to {newest}; "
            "a newer release may read it"
        )
