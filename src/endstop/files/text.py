"""Reading the text that users bring: encodings, strict JSON and typed escapes."""

import codecs
import json
import re
import warnings
from pathlib import Path
from typing import Any, TextIO

_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]
UNDECODED = re.compile("[\udc80-\udcff]")  # what `open_text` leaves of bytes it cannot read
# Real UTF-8, or a run of high bytes as in Cyrillic and East Asian code pages.
_NOT_WESTERN = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]|[\udc80-\udcff]{3}")
_ESCAPE = re.compile(r"\\([nrt\\]|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4})")
_LETTER_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def open_text(path: Path, encoding: str | None = None) -> TextIO:
    """Open a file with its line ends untouched. Unreadable bytes match `UNDECODED`."""
    return path.open(encoding=encoding or _encoding_of(path), errors="surrogateescape", newline="")


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    if (guess := json.detect_encoding(start)) != "utf-8":  # UTF-16 with no mark has NUL bytes
        return guess
    undecoded = False
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        while block := text.read(1 << 20):
            if not block.isascii():
                if _NOT_WESTERN.search(block):
                    return "utf-8"
                undecoded = True
    if not undecoded:
        return "utf-8"
    warnings.warn(f"{path} is not UTF-8, so it is read as Windows-1252.", stacklevel=2)
    return "cp1252"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {key!r} is given twice")
            seen.add(key)
    return content


# Refuses a repeated key, where the usual decoder would keep the last value in silence.
JSON_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def unescape(text: str) -> str:
    r"""Read \n, \r, \t, \\, \xHH and \uHHHH. Any other backslash is itself."""
    return _ESCAPE.sub(lambda m: _LETTER_ESCAPES.get(m[1]) or chr(int(m[1][1:], 16)), text)
