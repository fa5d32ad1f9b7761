"""Arithmetic on sizes, and their spelling."""

import re
from fractions import Fraction

_UNITS = {"": 1, "b": 1} | {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("b", 1000), ("ib", 1024))
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def format_bytes(count: int) -> str:
    """Decimal units, as file listings and model cards use."""
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def parse_size(size: int | str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"size: expected an int of bytes or a str such as '620MB', got {size!r}")
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", str(size).strip().lower())
    if not found or found[2] not in _UNITS or ("." in found[1] and _UNITS[found[2]] == 1):
        raise ValueError(f"size: expected bytes, as in '620MB', '4.5GB' or '4GiB', got {size!r}")
    return int(Fraction(found[1]) * _UNITS[found[2]])
