"""A job's input, which is read several times and may be changed by someone in between."""

from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from endstop.batch.input_file import read_rows
from endstop.batch.row import RawRow
from endstop.contract.errors import InputError


class CountedInput:
    """The rows that a file had when the job began. It keeps a hash of each, and no copy."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        self._first_stamp = self._stamp()
        self._hashes = array("q", map(_hash, read_rows(path, encoding)))
        self.change: str | None = None  # why a reading ended early
        self.has_grown = False

    def __len__(self) -> int:
        return len(self._hashes)

    def rows(self) -> Iterator[tuple[int, RawRow]]:
        """Ends at a change without raising, so that the rows in flight are still kept."""
        number = -1
        try:
            for number, raw in enumerate(read_rows(self._path, self._encoding)):
                if number == len(self):
                    self.has_grown = True
                    return
                if _hash(raw) != self._hashes[number]:
                    self.change = f"its {raw.place} is not what it was"
                    return
                yield number, raw
            if number + 1 < len(self):
                self.change = f"it has {number + 1:,} of its {len(self):,} rows left"
        except InputError as error:
            if number + 1 < len(self):
                self.change = str(error).rstrip(".")
            else:
                self.has_grown = True

    def look_for_changes(self) -> None:
        """Those in rows that were read already, or in a file that has taken this one's name."""
        if not self.change and self._stamp() not in (self._first_stamp, None):
            for _ in self.rows():
                pass

    def _stamp(self) -> tuple[int, ...] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None


def _hash(raw: RawRow) -> int:
    return hash(repr(raw.content))
