"""An input file of any format, as a stream of rows."""

import codecs
from collections.abc import Iterator, Sequence
from pathlib import Path

from endstop.batch.csv_rows import read_csv
from endstop.batch.json_rows import read_json
from endstop.batch.row import PROMPT_COLUMNS, RawRow
from endstop.contract.errors import InputError
from endstop.files.text import open_text

_PARQUET_MARK = b"PAR1"
_ARCHIVE_MARKS = (b"PK\x03\x04", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xd0\xcf\x11\xe0")


def read_rows(
    path: Path, encoding: str | None = None, key_columns: Sequence[str] = PROMPT_COLUMNS
) -> Iterator[RawRow]:
    """Raises `InputError` if the file as a whole cannot be read. A bad row is yielded as one.

    A CSV file's header is the first line that names one of `key_columns`.
    """
    try:
        with path.open("rb") as binary:
            mark = binary.read(4)
        suffix = path.suffix.lower()
        if mark == _PARQUET_MARK or suffix == ".parquet":
            from endstop.batch.parquet_rows import read_parquet

            yield from read_parquet(path)
            return
        if mark.startswith(_ARCHIVE_MARKS):
            raise InputError("It is compressed, or a workbook. Give JSON, CSV or Parquet.")
        if encoding and codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        with open_text(path, encoding) as file:
            is_json = suffix.endswith(("json", "jsonl")) or file.read(99).lstrip()[:1] in ("{", "[")
            file.seek(0)
            yield from (
                read_json(file) if is_json and suffix != ".csv" else read_csv(file, key_columns)
            )
    except (OSError, ValueError, LookupError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}") from None
