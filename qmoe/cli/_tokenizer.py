"""Text to tokens and back, through transformers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Messages = list[dict[str, str]]


def _check_text(text: str) -> None:
    """Bytes that could not be decoded reach Python as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not UTF-8 at character {error.start + 1}") from None


class Tokenizer:
    def __init__(self, folder: Path, model_type: Any) -> None:
        try:
            from transformers import AutoConfig, AutoTokenizer
        except ImportError as error:
            raise ImportError("text needs a tokenizer: install qmoe with its hf extra") from error
        # Given no files, transformers may make an empty tokenizer and say nothing.
        if not any(
            (folder / n).is_file() for n in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder}: has no tokenizer files")
        self._folder = folder
        # With a config in hand it does not read config.json, in which it would refuse a BOM.
        options = {"config": AutoConfig.for_model(model_type), "trust_remote_code": False}
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, **options)
        except Exception as error:
            raise ValueError(
                f"{folder}: its tokenizer files could not be read ({error})"
            ) from error

    @property
    def can_chat(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def stop_tokens(self) -> set[int]:
        return {self._inner.eos_token_id} - {None}

    def encode(self, text: str) -> list[int]:
        _check_text(text)
        return self._inner.encode(text)

    def encode_chat(self, messages: Messages) -> list[int]:
        from jinja2 import TemplateError

        for message in messages:
            _check_text(message["content"])
        try:
            return self._inner.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
        except TemplateError as error:
            raise ValueError(f"{self._folder}: its chat template failed ({error})") from error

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
