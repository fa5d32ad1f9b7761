"""What the user types or pipes in."""

import codecs
import contextlib
import io
import select
import sys
from collections.abc import Container, Iterator

BOM = "\ufeff"
_PASTE_GAP = 0.02  # seconds; nobody types on so soon after Enter


def read_prompt() -> str:
    """All of standard input, with Unix line ends."""
    if not hasattr(sys.stdin, "buffer"):
        return sys.stdin.read().removeprefix(BOM)
    data = sys.stdin.buffer.read()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    encoding = "utf-16" if wide else "utf-8-sig"
    return io.TextIOWrapper(io.BytesIO(data), encoding, "surrogateescape").read()


def piped_turns() -> Iterator[str]:
    """A turn for each line."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    for line in sys.stdin:
        yield _trimmed(line)  # joined files have a BOM each


def typed_turns(commands: Container[str]) -> Iterator[str]:
    """A turn for each line that is typed on a terminal, and one for all the lines of a paste."""
    with contextlib.suppress(ImportError):
        import readline  # which gives input() line editing

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # Python turns it off
    while True:
        lines: list[str] = []
        try:
            lines.append(input("\n> "))
            # Where the terminal or macOS's libedit marks no paste, its lines arrive together.
            while lines[-1].strip() not in commands and _more_is_waiting():
                lines.append(input())
        except KeyboardInterrupt:
            continue  # drops the line, as a shell does
        except EOFError:
            yield _trimmed("\n".join(lines))
            return
        command = [lines.pop()] if lines[-1].strip() in commands else []
        yield from map(_trimmed, ["\n".join(lines), *command])


def _more_is_waiting() -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], _PASTE_GAP)[0])
    except OSError:  # Windows polls only sockets
        return False


def _trimmed(text: str) -> str:
    text = text.removeprefix(BOM).rstrip().lstrip("\n")
    return text if "\n" in text else text.lstrip()  # pasted code keeps its first indent
