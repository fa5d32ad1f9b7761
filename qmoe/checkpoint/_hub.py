"""Downloading from huggingface.co the files that a checkpoint needs, and no others."""

import contextlib
import glob
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from qmoe._runtime.aliases import Json
from qmoe.checkpoint._folder import listing_of, matching, processor_files, side_files, weight_files
from qmoe.checkpoint._source import CONFIG, QUANTIZATION_FILES, read_json
from qmoe.checkpoint._spare import needed_shards


class _Repository(Mapping[str, Path]):
    """The listing of one commit, whose files are downloaded when their paths are asked for."""

    def __init__(self, name: str, commit: str) -> None:
        self._name, self._commit = name, commit
        self._files = set(hub.list_repo_files(name, revision=commit))

    def __getitem__(self, file: str) -> Path:
        return Path(hub.hf_hub_download(self._name, file, revision=self._commit))

    def __contains__(self, file: object) -> bool:
        return file in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def fetch(self, files: list[str]) -> None:
        """Several at once."""
        if files:
            patterns = list(map(glob.escape, files))
            hub.snapshot_download(self._name, revision=self._commit, allow_patterns=patterns)


def download(name: str, revision: str | None, check: Callable[[Path], object], whole: bool) -> Path:
    """The folder in the cache. `check` gets it before the weights come, and may refuse them."""
    wanted = f"{CONFIG}; choose a repository in transformers' layout, not GGUF"
    with _explained(name, revision, wanted):
        return _download(name, revision, check, whole)


def download_files(name: str, revision: str | None, *files: str) -> Path:
    """The folder in the cache that has just these files, all of one commit."""
    for file in files:
        with _explained(name, revision, file):
            folder = Path(hub.hf_hub_download(name, file, revision=revision)).parent
        revision = folder.name
    return folder


@contextlib.contextmanager
def _explained(name: str, revision: str | None, wanted: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise FileNotFoundError(
            f"{name}: is gated; ask for access at https://huggingface.co/{name}, "
            "and log in with 'hf auth login' or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name}: no such folder, and no such model on huggingface.co; check the spelling, "
            "or if it is private, log in with 'hf auth login' or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"revision: {name} has no branch, tag or commit {revision!r}; "
            f"see https://huggingface.co/{name}/tree/main"
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise FileNotFoundError(f"{name}: has no {wanted}") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise _unreachable(name, error.__cause__ or error) from error


def _download(
    name: str, revision: str | None, check: Callable[[Path], object], whole: bool
) -> Path:
    # The folder is named for its commit, to which all else keeps even if the branch moves on.
    folder = Path(hub.hf_hub_download(name, CONFIG, revision=revision)).parent
    config = read_json(folder / CONFIG)
    try:
        files = _Repository(name, folder.name)
    except Exception as error:  # offline, for one; the HTTP client's errors share no other class
        if _is_cached(folder, config):
            return folder
        if isinstance(error, errors.HfHubHTTPError):
            raise
        raise _unreachable(name, error) from error
    files.fetch(matching(files, *QUANTIZATION_FILES))
    check(folder)
    found = weight_files(files, config, name)
    shards = found.shards if whole else needed_shards(found, config)
    if absent := [shard for shard in shards if shard not in files]:
        raise FileNotFoundError(f"{name}: has no {absent[0]}, which should hold weights")
    side_files(files)
    if whole:
        processor_files(files)
    files.fetch(shards)  # last, so that a folder with its weights has everything
    return folder


def _is_cached(folder: Path, config: Json) -> bool:
    try:
        found = weight_files(listing_of(folder), config, folder)
    except FileNotFoundError:
        return False
    return all((folder / shard).is_file() for shard in needed_shards(found, config))


def _unreachable(name: str, error: BaseException) -> FileNotFoundError:
    reason = str(error).strip().partition("\n")[0]
    return FileNotFoundError(
        f"{name}: no such folder, and it could not be fetched from huggingface.co ({reason})"
    )
