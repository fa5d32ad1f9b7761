"""Text to tokens and back, through transformers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Messages = list[dict[str, str]]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise ImportError("text needs a tokenizer: install qmoe with its hf extra") from error
        # Given no files, transformers may make an empty tokenizer and say nothing.
        if not any(
            (folder / n).is_file() for n in ("tokenizer.json", "tokenizer.model", "vocab.json")
        ):
            raise FileNotFoundError(f"{folder}: has no tokenizer files")
        self._inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @property
    def can_chat(self) -> bool:
        return bool(self._inner.chat_template)

    @property
    def stop_tokens(self) -> set[int]:
        return {self._inner.eos_token_id} - {None}

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text)

    def encode_chat(self, messages: Messages) -> list[int]:
        return self._inner.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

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
