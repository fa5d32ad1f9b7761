"""Ending a stream of text at a stop string."""

from collections.abc import Iterable, Iterator, Sequence


class StopStrings:
    """Cuts a stream before the first stop string to be completed, however its pieces fall.

    Attributes:
        found: the string that ended the last stream, or None.
    """

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = strings
        self.found: str | None = None

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The text before the stop. Whatever may be the start of one waits for the next piece."""
        self.found, text = None, ""
        for piece in pieces:
            text += piece
            hits = [(at + len(s), at, s) for s in self.strings if (at := text.find(s)) >= 0]
            if hits:
                _, start, self.found = min(hits)
                yield text[:start]
                return
            safe = next((i for i in range(len(text)) if self._may_start(text[i:])), len(text))
            yield text[:safe]
            text = text[safe:]
        yield text

    def _may_start(self, tail: str) -> bool:
        return any(string.startswith(tail) for string in self.strings)
