"""Writing to a terminal. Text from users and models is shown, never obeyed."""

import io
import re
import sys

from rich.console import Console
from rich.text import Text

EXIT_SOME_FAILED = 1
EXIT_CANNOT_RUN = 2

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
output = Console(markup=False, highlight=False, emoji=False)


def prepare() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8")
            stream.reconfigure(errors="backslashreplace")


def printable(text: str) -> str:
    """The text with its control characters, but for tab and newline, written as escapes."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def report(message: str) -> None:
    console.print(printable(message))


def show(line: str) -> None:
    print(printable(line))


def text(content: str, style: str) -> Text:
    return Text(printable(content), style)
