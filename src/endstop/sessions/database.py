"""The SQLite database of sessions, in a file or in memory. docs/formats.md has its format."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import msgspec

from endstop.contract.errors import EndstopError
from endstop.sessions.turns import FORMAT_VERSION

MAX_MEMORY_BYTES = 1 << 30
_APPLICATION_ID = int.from_bytes(b"Ends")
_BUSY_SECONDS = 30
_SESSION = "session INTEGER NOT NULL REFERENCES sessions ON DELETE CASCADE"
# A column that is marked as a chain holds the number of a list's last piece.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS about (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, created REAL, reward REAL
);
CREATE TABLE IF NOT EXISTS pieces (
    number INTEGER PRIMARY KEY, {_SESSION}, key BLOB, previous INTEGER, data BLOB,
    UNIQUE (session, key)
);
CREATE TABLE IF NOT EXISTS calls (
    number INTEGER PRIMARY KEY, {_SESSION}, response_id TEXT, created INTEGER,
    body_key BLOB, idempotency_key TEXT, warnings TEXT,
    messages INTEGER,  -- a chain, for previous_response_id
    arguments INTEGER  -- a chain, of the chat template's
);
CREATE INDEX IF NOT EXISTS calls_by_body ON calls (session, body_key);
CREATE INDEX IF NOT EXISTS calls_by_response ON calls (response_id);
CREATE TABLE IF NOT EXISTS turns (
    number INTEGER PRIMARY KEY, {_SESSION}, call INTEGER, parent INTEGER,
    start INTEGER, end INTEGER, history_key BLOB, key_with_stop BLOB,
    call_ids TEXT, finish_reason TEXT,
    token_ids INTEGER, thoughts INTEGER, settings INTEGER,  -- chains
    completion BLOB
);
CREATE INDEX IF NOT EXISTS turns_by_history ON turns (session, history_key);
CREATE INDEX IF NOT EXISTS turns_by_stop ON turns (session, key_with_stop);
CREATE INDEX IF NOT EXISTS turns_by_parent ON turns (parent);
CREATE INDEX IF NOT EXISTS turns_by_call ON turns (call);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StorageError(EndstopError):
    """Sessions cannot be read or written."""


class SessionsFullError(StorageError):
    """The sessions in memory have reached their bound."""


class Database:
    """With a `vocabulary`, it is opened for a server, and made if need be. Without, it is read."""

    def __init__(
        self,
        path: Path | None,
        vocabulary: Sequence[bytes] | None = None,
        max_memory_bytes: int = MAX_MEMORY_BYTES,
    ) -> None:
        self._where = str(path or "memory")
        self._bound, self._lock = None if path else max_memory_bytes, threading.Lock()
        mode = "ro" if vocabulary is None else "rwc"
        uri = f"{path.absolute().as_uri()}?mode={mode}" if path else ":memory:"
        with self._errors():
            self._database = sqlite3.connect(
                uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            self._check_format(may_be_new=vocabulary is not None)
            if vocabulary is not None:
                self._prepare(vocabulary)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchone()[0])

    def _check_format(self, may_be_new: bool) -> None:
        if may_be_new and not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return
        if self._pragma("application_id") != _APPLICATION_ID:
            raise StorageError(
                f"{self._where} is not a file of Endstop's sessions, or is a copy that lacks its "
                "-wal file. Give another."
            )
        if (version := self._pragma("user_version")) > FORMAT_VERSION:
            raise StorageError(
                f"{self._where} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade Endstop."
            )

    def _prepare(self, vocabulary: Sequence[bytes]) -> None:
        database = self._database
        # A commit is then in the kernel's hands, and outlives the process without a disk's delay.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA foreign_keys = ON")
        ours = hashlib.blake2b(msgspec.msgpack.encode(list(vocabulary)), digest_size=16).hexdigest()
        if not self._pragma("user_version"):  # an old file is not written, as its disk may be full
            database.executescript(_SCHEMA)
        query = "SELECT value FROM about WHERE name = 'vocabulary'"
        if (theirs := database.execute(query).fetchone()) is None:
            database.execute("INSERT OR IGNORE INTO about VALUES ('vocabulary', ?)", [ours])
        elif theirs[0] != ours:
            raise StorageError(
                f"{self._where} holds the token ids of another tokenizer. Give a new file."
            )

    def _check_room(self, times_the_bound: int, what: str) -> None:
        if self._bound is None:
            return
        pages = self._pragma("page_count") - self._pragma("freelist_count")
        if (used := pages * self._pragma("page_size")) >= times_the_bound * self._bound:
            raise SessionsFullError(
                f"Sessions take {used:,} bytes of memory, which leaves no room for {what}. Delete "
                "those that were read, raise --max-session-bytes, or serve with --sessions FILE."
            )

    def _reading(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    def _writing(self) -> AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN IMMEDIATE")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._lock, self._errors(), self._database as database:  # which commits or rolls back
            database.execute(begin)
            yield database

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StorageError(
                f"The sessions in {self._where} cannot be used: {error}. Check the path, its "
                "permissions and the free space."
            ) from None
