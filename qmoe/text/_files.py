"""Reading a file of plain text or JSON Lines, a piece at a time."""

import codecs
import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from qmoe.text._tokenizer import Messages, Passage

DOCUMENT_SEPARATOR = "\n\n"

_FIELDS = ("text", "content", "messages")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PIECE = 1 << 20  # characters

RenderChat = Callable[[Messages], Passage]


def read_text(path: Path, field: str | None, render_chat: RenderChat) -> Iterator[Passage]:
    """Pieces that join up to the text, with Unix line ends. A pipe serves too."""
    with _open(path) as file:
        first_lines = _first_lines(path, file)
        if not _has_records(path, first_lines[-1]):
            if field is not None:
                raise ValueError(
                    f"field: {field!r} names a key of JSON Lines, but {path} would be read as "
                    "plain text, since its first line is not a whole JSON object"
                )
            yield from itertools.chain(first_lines, iter(lambda: file.read(_PIECE), ""))
            return
        if not first_lines[-1].endswith("\n"):
            first_lines[-1] += file.readline()
        yield from join_documents(
            _documents(path, itertools.chain(first_lines, file), field, render_chat)
        )


def is_json_lines(path: Path) -> bool:
    """Whether `read_text` takes a file for records. Asking would use up a pipe."""
    with _open(path) as file:
        return _has_records(path, _first_lines(path, file)[-1])


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.TextIOWrapper]:
    with path.open("rb") as raw:
        wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        with io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig") as file:
            try:
                yield file
            except UnicodeDecodeError as error:
                raise _not_text(path, error.reason) from None


def _not_text(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path}: is not text in UTF-8, or in UTF-16 with a BOM ({reason})")


def _first_lines(path: Path, file: io.TextIOWrapper) -> list[str]:
    """Up to the first that is not blank."""
    first_lines = [file.readline(_PIECE)]
    while first_lines[-1].isspace():
        first_lines.append(file.readline(_PIECE))
    if "\0" in first_lines[-1]:
        raise _not_text(path, "it holds NUL characters")
    return first_lines


def _has_records(path: Path, first_line: str) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES or _is_record(first_line)


def join_documents(documents: Iterable[Passage]) -> Iterator[Passage]:
    filled = (d for d in documents if not isinstance(d, str) or d.strip())
    for i, document in enumerate(filled):
        yield from (DOCUMENT_SEPARATOR, document) if i else (document,)


def _is_record(line: str) -> bool:
    if len(line) == _PIECE:  # only its start is known
        return line.startswith('{"')
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _documents(
    path: Path, lines: Iterable[str], field: str | None, render_chat: RenderChat
) -> Iterator[Passage]:
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):  # joined files have a BOM each
            continue
        try:
            text = _record_text(json.loads(line), field, render_chat)
            if isinstance(text, str):
                text.encode()  # JSON can spell half of a surrogate pair, which is no character
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {number}: is not JSON ({error.msg}); JSON Lines has one whole "
                "record on each line"
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        yield text


def _record_text(record: Any, field: str | None, render_chat: RenderChat) -> Passage:
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object, got {type(record).__name__}")
    names = _FIELDS if field is None else (field,)
    if not (present := [name for name in names if name in record]):
        raise ValueError(
            f"has no {' or '.join(map(repr, names))}; name the field that holds the text, "
            f"one of {list(record)}"
        )
    name = next(filter(record.get, present), present[0])  # merged sets have nulls in the others
    if isinstance(value := record[name], str | None):
        return value or ""
    if isinstance(value, list) and all(_is_message(message) for message in value):
        return render_chat(value) if value else ""
    raise ValueError(f"expected {name!r} to be text, or messages with a role and text as content")


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )
