"""An open checkpoint: its config, its format and its tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from qmoe._runtime.aliases import Json, PathLike, Progress
from qmoe.checkpoint._folder import listing_of, side_files, weight_files
from qmoe.checkpoint._migration import migrated
from qmoe.checkpoint._readers import find_reader
from qmoe.checkpoint._readers.base import Stored
from qmoe.checkpoint._source import CONFIG, check_format_version, read_json
from qmoe.checkpoint._spare import needed_shards, prediction_layers, spare_tensors
from qmoe.checkpoint._tensors import TensorFiles
from qmoe.formats import Scheme
from qmoe.models import FAMILIES, family_of

# 2 lets weights that are coded in floats meet rounded activations. 3 adds table codings, and
# folders for mapping.
FORMAT_VERSION = 3

_UNNEEDED = re.compile(
    r"""(
    rotary_emb\.inv_freq                            # a table that is computed
    # What quantized attention and a quantized KV cache would need:
    | \.([qkv]|kv|prob)_(scale|zero_point|global_scale)
    | \.([qkv]_proj\.|prob_)output_(scale|zero_point)
    | attn\.(q|[kv]_cache)\.scale
    | \.[kv]_proj\.[kv]_bias                        # ModelOpt centres the cache, and undoes that
    | \.(kv_cache_|fa_[qkv]\.)(scale|offset)        # msModelSlim's
    | norm\.module\.(weight|bias)                   # its second copy of a norm
    )$""",
    re.VERBOSE,
)
_INNER_NORM = re.compile(r"(.*norm)\.module\.(weight|bias)")


def read_config(folder: Path) -> Json:
    """A folder's config.json, unless a newer qmoe wrote it."""
    config = read_json(listing_of(folder)[CONFIG])
    if "qmoe" in config:
        check_format_version(config["qmoe"], FORMAT_VERSION, folder)
    return migrated(config)


def is_quantized(folder: Path) -> bool:
    """Whether any weight is packed. A folder for mapping has a reader even if none is."""
    reader = find_reader(folder, read_config(folder))[1]
    return bool(reader and not reader.only_floats)


def check_mappable(folder: Path, origin: object) -> None:
    """Refuse to map a folder that was not written for it. Its weights need not be there yet."""
    reader = find_reader(folder, read_config(folder))[1]
    if not (reader and reader.mappable):
        raise ValueError(
            f"mmap: {origin} is not laid out for mapping; convert it once, with "
            f"'qmoe quantize {origin} NEW_FOLDER --target mmap' or qmoe.convert's target='mmap'"
        )


def read_side_files(folder: Path) -> dict[str, bytes]:
    """Its configs and its whole tokenizer, by their names in it."""
    return side_files(listing_of(folder))


def find_checkpoint(
    source: PathLike,
    revision: str | None = None,
    whole: bool = False,
    check: Callable[[Path], object] = lambda folder: None,
    mmap: bool = False,
) -> Path:
    """The folder of a checkpoint of any family, downloaded if its format can be read.

    Args:
        whole: download even the shards that hold nothing for the decoder.
        check: gets the folder before any weights are downloaded, and may refuse them.
        mmap: refuse one that cannot be mapped.
    """

    def check_all(folder: Path) -> None:
        check(folder)
        find_reader(folder, read_config(folder))
        if mmap:
            check_mappable(folder, source)

    if path := local_folder(source, revision):
        if CONFIG not in listing_of(path):
            raise FileNotFoundError(f"{source}: not a model folder, since it has no {CONFIG}")
        if mmap:
            check_mappable(path, source)
        return path
    if not is_hub_name(source):
        raise FileNotFoundError(f"{source}: no such folder, and not a name like 'owner/model'")
    try:
        from qmoe.checkpoint._hub import download
    except ImportError as error:
        raise ImportError(
            f"{source}: no such folder, and downloading a model needs qmoe's hf extra"
        ) from error
    return download(str(source), revision, check_all, whole)


def find_model(source: PathLike, revision: str | None = None, mmap: bool = False) -> Path:
    """As `find_checkpoint`, for one that the decoder must be able to run, and perhaps to map."""

    def check(folder: Path) -> None:
        config = read_config(folder)
        family_of(config.get("model_type")).read_config(config)

    return find_checkpoint(source, revision, check=check, mmap=mmap)


def is_hub_name(source: PathLike) -> bool:
    """Whether it has the form of a name on huggingface.co."""
    return isinstance(source, str) and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source))


def check_revision(revision: str | None) -> None:
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ValueError(f"revision: expected a branch, a tag or a commit, got {revision!r}")


def local_folder(source: PathLike, revision: str | None) -> Path | None:
    """None if nothing is at that path, so that it may be a name on huggingface.co."""
    check_revision(revision)
    if not (path := Path(source).expanduser()).exists():
        return None
    if not path.is_dir():
        raise NotADirectoryError(f"{source}: expected a model's folder, not a file")
    if revision:
        raise ValueError(f"revision: is for a name on huggingface.co, but {source} is a folder")
    return path


class Checkpoint(TensorFiles):
    """A checkpoint's tensors, together with what its config says about them.

    Args:
        whole: open even the shards that hold only spare tensors, if they are there.
        places: with `paths`, what their index says.
        mapped: as for `TensorFiles`.

    Attributes:
        family: None if qmoe has no description of it.
        wrapper: None unless the family's model is inside a multimodal one.
        spare: the tensors that the decoder leaves out on purpose, in open shards or not.
        method, reader: None if it is not quantized.
    """

    def __init__(
        self,
        folder: Path,
        paths: Sequence[Path] = (),
        progress: Progress | None = None,
        whole: bool = False,
        places: Mapping[str, Path] | None = None,
        mapped: bool = False,
    ) -> None:
        if mapped:
            check_mappable(folder, folder)
        files = listing_of(folder)
        self.config = read_config(folder) if CONFIG in files else {}
        self.family = FAMILIES.get(str(self.config.get("model_type")))
        self.wrapper = self.family.wrapper_of(self.config) if self.family else None
        self.method, self.reader = find_reader(folder, self.config)
        places = places or {}
        if not paths:
            found = weight_files(files, self.config, folder)
            shards = {name: files.get(name, folder / name) for name in found.shards}
            needed = set(needed_shards(found, self.config))
            paths = [p for name, p in shards.items() if name in needed or (whole and p.is_file())]
            places = {tensor: shards[shard] for tensor, shard in found.places.items()}
        super().__init__(paths, progress, places, mapped)
        self.spare = spare_tensors(self.unused | places.keys(), self.config)

    def disk_names(self, name: str) -> list[str]:
        """The names that a module or tensor of the decoder may have here."""
        names = self.family.disk_names(name) if self.family else []
        if not self.wrapper:
            return names
        return [outer for inner in names for outer in self.wrapper.outer_names(inner)]

    def aliases(self, module: str) -> list[str]:
        if self.wrapper:
            return self.wrapper.aliases(module)
        return self.family.under_each_root(module) if self.family else [module]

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
        layers = prediction_layers(self.unused | {name for name in self.spare if name not in self})
        for name in list(self.unused):
            if (inner := _INNER_NORM.fullmatch(name)) and not name.startswith(layers):
                self._check_is_copy(name, ".".join(inner.groups()))
            if self.is_unneeded(name) or name.startswith(layers) or self._is_zero_norm_bias(name):
                self.skip(name)

    def is_unneeded(self, name: str) -> bool:
        """Whether its header shows that no model would use it."""
        placeholder = name.endswith(".novices") and not self.nbytes(name)  # llm-compressor's
        return placeholder or bool(_UNNEEDED.search(name))

    def _check_is_copy(self, inner: str, outer: str) -> None:
        """msModelSlim's earlier releases smooth only the inner norm, and keep the original outside.

        Which of the two a projection needs then depends on whether it was left in float.
        """
        unclaimed = self.unused & {outer}
        expected = self.read_finite(outer) if outer in self else None
        self.unused |= unclaimed
        found = self.read_finite(inner).float()
        if found.any() if expected is None else not found.equal(expected.float()):
            raise ValueError(
                f"{inner}: is smoothed, and {outer} is not; "
                "quantize the model again with a newer msModelSlim"
            )

    def _is_zero_norm_bias(self, name: str) -> bool:
        if not name.endswith("norm.bias"):
            return False
        if self.read_finite(name).any():
            self.unused.add(name)
        return name not in self.unused
