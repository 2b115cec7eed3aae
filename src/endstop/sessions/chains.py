"""Lists in SQLite that store what they share at their beginning only once.

A list is cut into pieces, and each piece points to the one before it. A chat's next prompt then
adds only its new pieces, whether or not it goes on from a sampled turn.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Sequence

import numpy as np

_NUMBERS_A_PIECE = 128
_NUMBER = np.dtype("<i4")

_READ = """
WITH RECURSIVE chain AS (
    SELECT number, previous, data FROM pieces WHERE number = ?
    UNION ALL
    SELECT pieces.number, pieces.previous, pieces.data
    FROM pieces JOIN chain ON pieces.number = chain.previous
)
SELECT data FROM chain
"""


def write(database: sqlite3.Connection, session: int, pieces: Sequence[bytes]) -> int | None:
    """The number of the last piece, which is the same for equal lists."""
    keys = [b""]
    for piece in pieces:
        keys.append(hashlib.blake2b(piece, key=keys[-1], digest_size=16).digest())
    known, last = len(pieces), None
    find = "SELECT number FROM pieces WHERE session = ? AND key = ?"
    while known and not (last := database.execute(find, (session, keys[known])).fetchone()):
        known -= 1
    number: int | None = last[0] if last else None
    insert = "INSERT INTO pieces (session, key, previous, data) VALUES (?, ?, ?, ?)"
    for key, piece in zip(keys[known + 1 :], pieces[known:], strict=True):
        number = database.execute(insert, (session, key, number, piece)).lastrowid
    return number


def read(database: sqlite3.Connection, last: int | None) -> list[bytes]:
    return [data for (data,) in database.execute(_READ, (last,))][::-1]


def pieces_of(numbers: Sequence[int]) -> list[bytes]:
    data, size = np.array(numbers, _NUMBER).tobytes(), _NUMBERS_A_PIECE * _NUMBER.itemsize
    return [data[start : start + size] for start in range(0, len(data), size)]


def numbers_in(pieces: Iterable[bytes]) -> list[int]:
    return np.frombuffer(b"".join(pieces), _NUMBER).tolist()  # type: ignore[no-any-return]
