"""Cutting a text into windows of tokens."""

import io
import itertools
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qmoe._runtime.checks import INDICES, check_dtype
from qmoe.text._files import join_documents, read_text
from qmoe.text._tokenizer import TOKENIZER_FILES, Tokenizer

# A file, documents, or token ids: one run of them, or several.
Text = str | os.PathLike[str] | Iterable[Any]

_ID = "q"  # int64, to `array`


class Windows(ExitStack):
    """Consecutive windows of a text. Use it in a ``with`` block.

    The tokens wait in a temporary file, so all of the text is checked and counted before any long
    work begins, and memory does not grow with it.

    Args:
        name: of the argument that `text` came in, for errors.
        model: has the tokenizer, unless `text` is token ids.
        most: stop reading once there are this many windows.

    Attributes:
        origin: the file, or else `name`.
        tokens: how many were read.
    """

    def __init__(
        self,
        name: str,
        text: Text,
        model: nn.Module,
        length: int,
        field: str | None = None,
        most: int | None = None,
    ) -> None:
        super().__init__()
        self.origin = str(text) if isinstance(text, str | os.PathLike) else name
        self._prefix, runs = _tokenize(name, text, model, field)
        self._step, self._max_windows, self.tokens = max(length - len(self._prefix), 1), most, 0
        with ExitStack() as opened:
            self._file = opened.enter_context(tempfile.TemporaryFile())
            for run in runs:
                self._file.write(array(_ID, run))
                self.tokens += len(run)
                if len(self) == most:
                    break
            self.push(opened.pop_all())

    def __len__(self) -> int:
        """The number of whole windows."""
        return min(self.tokens // self._step, self._max_windows or self.tokens)

    def read(self, index: int) -> Tensor:
        """One window, ``[1, length]`` or less at the end, starting with any BOS token."""
        ids = array(_ID)
        self._file.seek(index * self._step * ids.itemsize)
        ids.frombytes(self._file.read(self._step * ids.itemsize))
        return torch.tensor([[*self._prefix, *ids]], dtype=torch.long)


def _tokenize(
    name: str, text: Text, model: nn.Module, field: str | None
) -> tuple[list[int], Iterable[list[int]]]:
    """The tokens that start every window, and the text's own in chunks."""
    if isinstance(text, str | os.PathLike):
        path, tokenizer = _existing_file(name, text), tokenizer_of(model, name)
        pieces = read_text(path, field, tokenizer.render_chat)
        return tokenizer.prefix_tokens, tokenizer.encode_pieces(pieces)
    if field is not None:
        raise ValueError(f"field: applies only when {name} is a file")
    if not isinstance(text, Iterable) or isinstance(text, bytes | bytearray | io.IOBase):
        raise TypeError(
            f"{name}: expected a path, a list of strings or token ids, got {type(text).__name__}"
        )
    items = iter([text] if isinstance(text, Tensor) or hasattr(text, "keys") else text)
    first = list(itertools.islice(items, 1))
    items = itertools.chain(first, items)
    if first and isinstance(first[0], str):
        if os.path.isfile(first[0]):
            raise ValueError(f"{name}: a list holds texts, but {first[0]} is a file; pass it alone")
        tokenizer = tokenizer_of(model, name)
        return tokenizer.prefix_tokens, tokenizer.encode_pieces(
            join_documents(_strings(name, items))
        )
    return [], _id_chunks(name, items)


def tokenizer_of(model: nn.Module, name: str) -> Tokenizer:
    if not _tokenizer_files(model):
        raise ValueError(f"{name}: the model has no tokenizer files, so it takes only token ids")
    owner: Any = model
    return Tokenizer.from_files(owner._side_files, owner.config.model_type)


def _tokenizer_files(model: nn.Module) -> dict[str, bytes]:
    files = getattr(model, "_side_files", {})
    return {name: files[name] for name in TOKENIZER_FILES if name in files}


def check_same_tokens(model: nn.Module, reference: nn.Module) -> None:
    """Refuse a reference with another vocabulary, if both models have a tokenizer."""
    ours, theirs = map(_tokenizer_files, (model, reference))
    if ours and theirs and ours != theirs:
        ids, others = (tokenizer_of(m, "reference").vocabulary for m in (model, reference))
        if ids != others:
            raise ValueError("reference: has another tokenizer, so its logits mean other tokens")


def _existing_file(name: str, file: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(file))
    if os.path.isdir(path):
        raise IsADirectoryError(f"{file}: expected a file of text, not a folder")
    if not os.path.exists(path):  # unlike Path.exists, it takes a name that is too long
        shown = str(file) if len(str(file)) < 200 else f"{str(file)[:40]!r}..."
        raise FileNotFoundError(f"{name}: expected a file of text, and {shown} does not exist")
    return path


def _strings(name: str, items: Iterable[Any]) -> Iterator[str]:
    for i, item in enumerate(items):
        if not isinstance(item, str):
            raise TypeError(f"{name}: expected only strings, got {type(item).__name__} at {i}")
        yield item


def _id_chunks(name: str, items: Iterable[Any]) -> Iterator[list[int]]:
    for item in items:
        mask = None
        if hasattr(item, "keys") and "input_ids" in item:  # as a tokenizer returns them
            item, mask = item["input_ids"], item.get("attention_mask")
        if isinstance(item, list) and item and isinstance(item[0], list):  # perhaps of any lengths
            item, mask = (rows and list(itertools.chain(*rows)) for rows in (item, mask))
        try:
            ids = torch.as_tensor(item)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{name}: expected strings or token ids, got {type(item).__name__}"
            ) from None
        if ids.numel() and ids.dtype not in (torch.uint16, torch.uint32):  # as corpora store them
            check_dtype(name, ids.dtype, INDICES)
        ids = ids if mask is None else ids[torch.as_tensor(mask).bool()]
        for part in ids.flatten().split(1 << 16):
            yield part.tolist()
