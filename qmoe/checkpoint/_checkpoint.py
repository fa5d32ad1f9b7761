"""An open checkpoint: its config, its format and its tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe.checkpoint._readers import find_reader
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._source import CONFIG, check_format_version, find_folder, read_json
from qmoe.checkpoint._tensors import TensorFiles, weight_files
from qmoe.formats import Scheme
from qmoe.models import FAMILIES, family_of

FORMAT_VERSION = 2  # 1 has no FP8 activations, and its readers would leave them in float

# A table that is computed, what a quantized KV cache would need, and llm-compressor's placeholder.
_UNNEEDED = re.compile(r"(rotary_emb\.inv_freq|\.[qkv]_scale|\.kv_cache_(scale|offset)|\.novices)$")
# Only a layer that predicts a further token has these. Generation does not use it.
_PREDICTOR = re.compile(r"(model\.layers\.\d+\.)(eh_proj|enorm|hnorm|shared_head)\.")


def read_config(folder: Path) -> Json:
    """A folder's config.json, unless a newer qmoe wrote it."""
    config = read_json(folder / CONFIG)
    if "qmoe" in config:
        check_format_version(config["qmoe"], FORMAT_VERSION, folder)
    return config


def find_checkpoint(source: PathLike) -> Path:
    """The folder of a checkpoint of any family, downloaded if its format can be read."""
    return find_folder(source, lambda folder: find_reader(folder, read_config(folder)))


def find_model(source: PathLike) -> Path:
    """As `find_checkpoint`, for one that the decoder must be able to run."""

    def check_config(folder: Path) -> None:
        config = read_config(folder)
        family_of(config.get("model_type")).read_config(config)
        find_reader(folder, config)

    return find_folder(source, check_config)


class Checkpoint(TensorFiles):
    """A checkpoint's tensors, together with what its config says about them.

    Attributes:
        family: None if qmoe has no description of it.
        method, reader: None if it is not quantized.
    """

    def __init__(self, folder: Path, paths: Sequence[Path] = (), progress: Progress | None = None):
        self.config = read_config(folder) if (folder / CONFIG).is_file() else {}
        self.family = FAMILIES.get(str(self.config.get("model_type")))
        self.method, self.reader = find_reader(folder, self.config)
        super().__init__(paths or weight_files(folder), progress)

    def scheme(self, stored: Stored) -> Scheme | None:
        """None for a float matrix."""
        if scheme := self.reader and self.reader.scheme(stored):
            return scheme
        if stored.has("weight_packed", "qweight", "blocks", "codes") or stored.has_codes:
            said = f"not as {self.method} is" if self.method else f"{CONFIG} does not say how"
            raise ValueError(f"{stored.module}: is quantized, but {said}")
        return None

    def skip_unneeded(self) -> None:
        """Of the tensors that the model has not claimed."""
        layers = tuple({found[1] for name in self.unused if (found := _PREDICTOR.match(name))})
        for name in [n for n in self.unused if _UNNEEDED.search(n) or n.startswith(layers)]:
            self.skip(name)
