"""Text to tokens and back, through transformers."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

Messages = list[dict[str, str]]

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CHUNK = 1 << 16  # characters that are tokenized at once
_OVERLAP = 1 << 10  # how far a token may depend on the characters around it


def _check_text(text: str) -> None:
    """Refuse bytes that could not be decoded, which reach Python as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not UTF-8 at character {error.start + 1}") from None


class Tokenizer:
    """A checkpoint's tokenizer and chat template.

    Args:
        origin: what errors call it; by default the folder.
    """

    def __init__(self, folder: Path, model_type: Any, origin: str | None = None) -> None:
        try:
            from transformers import AutoConfig, AutoTokenizer
        except ImportError as error:
            raise ImportError("text needs a tokenizer: install qmoe with its hf extra") from error
        # Given no files, transformers may make an empty tokenizer and say nothing.
        self._origin = origin or folder
        if not any((folder / name).is_file() for name in TOKENIZER_FILES):
            raise FileNotFoundError(f"{self._origin}: has no tokenizer files")
        # With a config in hand it does not read config.json, in which it would refuse a BOM.
        options = {"config": AutoConfig.for_model(model_type), "trust_remote_code": False}
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, **options)
        except Exception as error:
            raise ValueError(
                f"{self._origin}: its tokenizer files could not be read ({error})"
            ) from error

    @staticmethod
    def from_files(files: Mapping[str, bytes], model_type: str) -> Tokenizer:
        """A tokenizer from the contents of its files, as a loaded model keeps them."""
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            return Tokenizer(Path(folder), model_type, "model")

    @property
    def prefix_tokens(self) -> list[int]:
        """What it puts before every text: a BOS token, or nothing."""
        found = self._inner("a", return_special_tokens_mask=True)
        return found["input_ids"][: found["special_tokens_mask"].index(0)]

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def can_chat(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def stop_tokens(self) -> set[int]:
        return {self._inner.eos_token_id} - {None}

    @property
    def special_tokens(self) -> dict[str, int]:
        """The ids of those that decoding leaves out, by their text."""
        added = self._inner.added_tokens_decoder
        return {token.content: i for i, token in added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        _check_text(text)
        return self._inner.encode(text)

    def encode_pieces(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the joined pieces, without `prefix_tokens`, in bounded memory."""
        text, first = "", 0
        for piece in pieces:
            for start in range(0, len(piece), _CHUNK):
                text += piece[start : start + _CHUNK]
                if len(text) >= _CHUNK:
                    yield self._tokens_between(text, first, len(text) - _OVERLAP)
                    text, first = text[-2 * _OVERLAP :], _OVERLAP
        yield self._tokens_between(text, first, len(text) + 1)

    def _tokens_between(self, text: str, first: int, end: int) -> list[int]:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = self._inner(text, **options)
        pairs = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [token for token, (start, _) in pairs if first <= start < end]

    def encode_chat(self, messages: Messages) -> list[int]:
        for message in messages:
            _check_text(message["content"])
        return self._apply_template(messages, add_generation_prompt=True, return_dict=False)

    def render_chat(self, messages: Messages) -> str:
        if not self.can_chat:
            raise ValueError(f"{self._origin}: has no chat template")
        return self._apply_template(messages, tokenize=False)

    def _apply_template(self, messages: Messages, **options: bool) -> Any:
        from jinja2 import TemplateError

        try:
            return self._inner.apply_chat_template(messages, **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"{self._origin}: its chat template failed ({error})") from error

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """Text as the tokens arrive. A character that spans several tokens waits for its last."""
        window: list[int] = []  # starts with the tokens last shown, which decide the next spacing
        shown = 0
        for token in tokens:
            window.append(token)
            before, text = self._decode(window[:shown]), self._decode(window)
            if len(text) > len(before) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text[len(before) :]
                window = window[shown:]
                shown = len(window)
        yield self._decode(window)[len(self._decode(window[:shown])) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._inner.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
