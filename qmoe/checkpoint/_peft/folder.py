"""The two files of an adapter, and finding them."""

from pathlib import Path
from typing import NamedTuple

from qmoe._runtime.aliases import PathLike
from qmoe.checkpoint._checkpoint import check_revision, is_hub_name
from qmoe.checkpoint._staging import files_aside
from qmoe.checkpoint._tensors import name_some

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."  # of every tensor's name
# The metadata with qmoe's record. In the config, PEFT would warn of a key that it does not know.
RECORD, FORMAT_VERSION = "qmoe_peft", 1
# In the config of an adapter from a smoothed model, so that PEFT without qmoe does warn, by name.
SMOOTHING_KEY = "fits_only_weights_smoothed_by_qmoe"
_PICKLE = "adapter_model.bin"


class PeftFolder(NamedTuple):
    config: Path
    tensors: Path


def find_peft(source: PathLike, revision: str | None) -> PeftFolder | None:
    """None if `source` names some other file. It may name one of the folder's own."""
    path = Path(source).expanduser()
    remote = not path.exists() and is_hub_name(source) and not path.parent.is_dir()
    if remote := remote and path.suffix != ".safetensors":
        check_revision(revision)
    elif revision is not None:
        raise ValueError(f"revision: is for a name on huggingface.co, but {source} is a path")
    if remote:
        return _files_in(_download(str(source), revision), source)
    if path.name in (CONFIG, TENSORS, _PICKLE) and path.with_name(CONFIG).is_file():
        return _files_in(path.parent, path.parent)
    return _files_in(path, source) if path.is_dir() else None


def _download(name: str, revision: str | None) -> Path:
    try:
        from qmoe.checkpoint._hub import download_files
    except ImportError as error:
        raise ImportError(
            f"{name}: no such folder, and downloading an adapter needs qmoe's hf extra"
        ) from error
    return download_files(name, revision, CONFIG, TENSORS)


def _files_in(folder: Path, origin: object) -> PeftFolder:
    aside = files_aside(folder, CONFIG)
    found = PeftFolder(*(aside.get(name, folder / name) for name in (CONFIG, TENSORS)))
    if not found.config.is_file():
        inner = [path.parent.name for path in folder.glob(f"*/{CONFIG}")]
        raise FileNotFoundError(
            f"{origin}: not an adapter's folder, since it has no {CONFIG}"
            + (f"; choose one of its folders {name_some(inner)}" if inner else "")
        )
    if not found.tensors.is_file() and (folder / _PICKLE).is_file():
        raise ValueError(
            f"{folder / _PICKLE}: is a pickle, which qmoe never reads; load it with PEFT, whose "
            f"save_pretrained writes {TENSORS}"
        )
    return found
