"""A reply as it is written: the answer on standard output, and the reasoning on standard error."""

import sys
from collections.abc import Iterable, Iterator

from qmoe.cli._console import note
from qmoe.text import ANSWER, Piece


class Transcript:
    """Collects a reply by the fields of its message. With `echo`, it also prints it as it comes."""

    def __init__(self, echo: bool) -> None:
        self.echo = echo
        self.fields = {ANSWER: ""}
        self.is_reasoning = False

    @property
    def reasoning(self) -> str | None:
        return next((text for field, text in self.fields.items() if field != ANSWER), None)

    def answer_of(self, pieces: Iterable[Piece]) -> Iterator[str]:
        """Takes the reasoning, and passes the answer on, to be cut and handed to `add_answer`."""
        for field, text in pieces:
            if field == ANSWER:
                self._end_reasoning()
                yield text
                continue
            self.fields[field] = self.fields.get(field, "") + text
            if self.echo:
                shown = text if self.is_reasoning else f"[reasoning]\n{text.lstrip()}"
                print(shown, end="", file=sys.stderr, flush=True)
            self.is_reasoning = True

    def add_answer(self, text: str) -> None:
        self.fields[ANSWER] += text
        if self.echo:
            print(text, end="", flush=True)

    def end(self) -> None:
        if self.echo:
            print(file=sys.stderr, end="\n" if self.is_reasoning else "", flush=True)
            print(flush=True)

    def _end_reasoning(self) -> None:
        if self.is_reasoning and self.echo:
            note("\n[answer]")
        self.is_reasoning = False
