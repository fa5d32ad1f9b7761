"""A checkpoint's small files: their names, and reading them within a limit."""

import json
from pathlib import Path
from typing import Any

from qmoe._runtime.aliases import Json

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# Where some formats keep their options, and the method that each file implies.
QUANTIZATION_FILES = {
    "quant_model_description*.json": "msmodelslim",
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
}
LARGEST_FILE = 10**8  # bytes, as for a safetensors header


def refuse_lfs_pointer(path: Path) -> None:
    """A clone without Git LFS has small text files in place of the large ones."""
    with path.open("rb") as file:
        if b"version https://git-lfs" in file.read(32):
            raise ValueError(f"{path}: is a Git LFS pointer, not the file; run 'git lfs pull'")


def read_bytes(path: Path) -> bytes:
    """All of a file, whose size is checked first."""
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise ValueError(f"{path}: has {size:,} bytes, and the limit is {LARGEST_FILE:,}")
    return path.read_bytes()


def read_json(path: Path) -> Json:
    """The JSON object in a file."""
    refuse_lfs_pointer(path)
    return parse_json(read_bytes(path), path)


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
