"""Rows of a JSON or JSON Lines file. Either may have the other's extension."""

import re
from collections.abc import Iterator
from typing import Any, TextIO

from endstop.batch.row import RawRow
from endstop.contract.errors import InputError
from endstop.files.text import JSON_DECODER, UNDECODED

_BETWEEN_ROWS = re.compile(r"[\s,]*")
_COMMENTS = ("#", "//", "```")
_COMMENT_LINES = re.compile(r"^[ \t]*(?:#|//|```).*", re.MULTILINE)


def read_json(file: TextIO) -> Iterator[RawRow]:
    lines = map(str.strip, file)
    first = next((line for line in lines if line and not line.startswith(_COMMENTS)), "")
    file.seek(0)
    if first.startswith(("[", "{")) and not isinstance(_parse_line(first), dict):
        # An array, or objects that span lines. Failing both, it is lines with a bad first one.
        try:
            return iter(_document_rows(_COMMENT_LINES.sub("", file.read())))
        except InputError:
            file.seek(0)
            if first in ("[", "{") or first.startswith("[{"):
                raise
    return _line_rows(file)


def _line_rows(file: TextIO) -> Iterator[RawRow]:
    for number, line in enumerate(file, 1):
        line = line.strip().lstrip("\ufeff")  # files joined with `cat` keep their marks
        if line and not line.startswith(_COMMENTS):
            yield RawRow(f"line {number}", _parse_line(line))


def _parse_line(line: str) -> Any:
    if UNDECODED.search(line):
        return InputError("The line is not UTF-8. Say which encoding it is with --encoding.")
    try:
        return JSON_DECODER.decode(line.removesuffix(","))
    except (ValueError, RecursionError) as error:
        return InputError(f"The line is not JSON: {re.sub(r'line 1 | .char .*', '', str(error))}.")


def _document_rows(text: str) -> list[RawRow]:
    if UNDECODED.search(text):
        raise InputError("The file is not UTF-8. Say which encoding it is with --encoding.")
    position, end = len(text) - len(text.lstrip()), len(text.rstrip())
    if text[position] == "[":
        if text[end - 1] != "]":
            raise InputError("The file is not JSON: its array is not closed. Was it cut short?")
        position, end = position + 1, end - 1
    rows: list[RawRow] = []
    line, counted = 1, 0
    while (gap := _BETWEEN_ROWS.match(text, position)) and (position := gap.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            content, position = JSON_DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The row at line {line} is not JSON: {error}.") from None
        rows.append(RawRow(f"line {line}, row {len(rows) + 1}", content))
    return rows
