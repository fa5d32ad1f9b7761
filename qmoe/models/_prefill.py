"""Dividing prompts of any lengths among few calls of a model."""

from collections import Counter
from collections.abc import Iterator

# A call: how many tokens each row in it reads. Rows that read fewer than the most are padded.
Chunk = dict[int, int]

_SMALL_CALL = 512  # tokens; up to here one call beats two, whatever its padding
_PADDING = (
    64  # tokens that are worth padding to save a call; an eighth of the call, if that is more
)


def padded_chunks(lengths: Chunk, starts: dict[int, int], chunk_size: int) -> Iterator[Chunk]:
    """Read all prompts side by side, each leaving the batch after the call in which it ends.

    Args:
        starts: the tokens that each row has in the cache already.
    """
    end = max(starts[row] + length for row, length in lengths.items())
    total, whole = sum(lengths.values()), len(lengths) * max(lengths.values())
    one_call = whole <= min(chunk_size, max(_SMALL_CALL + total, 2 * total))
    while lengths:
        # A model may have no positions beyond the longest sequence, so padding stays within it.
        room = end - max(starts[row] for row in lengths)
        width = min(max(chunk_size // len(lengths), 1), max(lengths.values()), room)
        if not one_call:
            width = _thrifty_width(lengths, width)
        yield {row: min(length, width) for row, length in lengths.items()}
        lengths = {row: length - width for row, length in lengths.items() if length > width}
        end -= width


def _thrifty_width(lengths: Chunk, widest: int) -> int:
    """The widest call that needs little padding: `widest`, or else the length of some row."""
    counts = Counter(min(length, widest) for length in lengths.values())
    best = shorter = padding = 0
    for width in sorted(counts):
        padding += shorter * (width - best)
        if padding > max(_PADDING, len(lengths) * width // 8):
            break
        best, shorter = width, shorter + counts[width]
    return best


def unpadded_chunks(lengths: Chunk, chunk_size: int) -> Iterator[Chunk]:
    """Read in a pass for each different length, or for each binary digit if those are fewer."""
    ends = sorted(set(lengths.values()))
    digits = [1 << bit for bit in range(ends[-1].bit_length()) if any(n >> bit & 1 for n in ends)]
    if len(ends) <= len(digits):
        passes = [
            ([row for row, length in lengths.items() if length >= end], end - start)
            for start, end in zip([0, *ends], ends, strict=False)
        ]
    else:
        passes = [([row for row, n in lengths.items() if n & digit], digit) for digit in digits]
    for rows, count in passes:
        width = max(chunk_size // len(rows), 1)
        for start in range(0, count, width):
            yield dict.fromkeys(rows, min(width, count - start))
