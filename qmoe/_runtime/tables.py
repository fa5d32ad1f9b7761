"""Tables for a terminal."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has a "<" or a ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (zip(row, sides, widths, strict=True) for row in rows)
    lines = ("  ".join(f"{cell:{side}{width}}" for cell, side, width in row) for row in padded)
    return "\n".join(map(str.rstrip, lines))
