"""`SessionStore`: sessions in SQLite, in a file or in memory. docs/formats.md has the format."""

import hashlib
import json
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError
from endstop.contract.names import quote
from endstop.sessions import chains
from endstop.sessions.turns import FORMAT_VERSION, Turn, TurnTree

MAX_MEMORY_BYTES = 1 << 30
_APPLICATION_ID = int.from_bytes(b"Ends")
_BUSY_SECONDS = 30
_OF_ONE_TURN = ("max_tokens", "min_tokens", "seed")  # the other settings are stored once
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
    start INTEGER, end INTEGER, history_key BLOB, call_ids TEXT, finish_reason TEXT,
    token_ids INTEGER, thoughts INTEGER, settings INTEGER,  -- chains
    completion BLOB
);
CREATE INDEX IF NOT EXISTS turns_by_history ON turns (session, history_key);
CREATE INDEX IF NOT EXISTS turns_by_parent ON turns (parent);
CREATE INDEX IF NOT EXISTS turns_by_call ON turns (call);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SUMMARIES = """
SELECT id, created, reward, (SELECT count(*) FROM turns WHERE session = sessions.number)
FROM sessions WHERE id > ? ORDER BY id LIMIT ?
"""
_CANDIDATES = """
SELECT turns.number, start, finish_reason, call_ids, token_ids, thoughts, arguments
FROM turns JOIN calls ON calls.number = call WHERE turns.session = ? AND history_key = ?
ORDER BY EXISTS (SELECT 1 FROM turns AS later WHERE later.parent = turns.number), turns.number DESC
"""


class StorageError(EndstopError):
    """Sessions cannot be read or written."""


class SessionsFullError(StorageError):
    """The sessions in memory have reached their bound."""


class NoSessionError(EndstopError):
    """A session does not exist, or no longer does."""


class Attempt(NamedTuple):
    """What shows that two requests are attempts at one call."""

    body_key: bytes
    idempotency_key: str | None
    is_retry: bool  # by the SDK's own count

    def repeats(self, body_key: bytes, idempotency_key: str | None) -> bool:
        if body_key != self.body_key:
            return False
        if idempotency_key and self.idempotency_key:
            return idempotency_key == self.idempotency_key
        return self.is_retry


@dataclass(frozen=True)
class Call:
    """One request of a session, apart from its turns."""

    response_id: str
    created: int
    attempt: Attempt
    warnings: Sequence[str] = ()
    messages: Sequence[Any] = ()  # through its reply, if a later request may name that
    arguments: str = "{}"


class NewTurn(NamedTuple):
    """A turn, with what finds it again when it comes back as a message."""

    turn: Turn
    token_ids: list[int]
    history_key: bytes
    thoughts: list[int]
    call_ids: list[str]


class Candidate(NamedTuple):
    """A turn that a message may be. Its last three fields are chains."""

    number: int
    start: int
    finish_reason: str
    call_ids: str  # as JSON
    token_ids: int
    thoughts: int
    arguments: int


class SessionStore:
    """Any thread may call it, and a method that writes is one transaction.

    With a `vocabulary`, it is opened for a server, and made if need be. Without, it is only read.
    """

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

    def find(self, session_id: str) -> int | None:
        """A session's number, which one that is made again under its id does not get."""
        with self._reading() as database:
            return _number_of(database, session_id)

    def open(self, session_id: str) -> int:
        with self._writing() as database:
            if (number := _number_of(database, session_id)) is not None:
                return number
            self._check_room(1, "a new session")
            insert = "INSERT INTO sessions (id, created) VALUES (?, ?)"
            return database.execute(insert, (session_id, time.time())).lastrowid or 0

    def record(self, session: int, call: Call, turns: Sequence[NewTurn]) -> None:
        with self._writing() as database:
            if not database.execute(
                "SELECT 1 FROM sessions WHERE number = ?", [session]
            ).fetchone():
                raise NoSessionError("The session was deleted while this request ran.")
            self._check_room(2, "another turn")
            chain = partial(chains.write, database, session)
            messages = chain([json.dumps(message).encode() for message in call.messages])
            values = session, call.response_id, call.created, *call.attempt[:2]
            more = json.dumps(call.warnings), messages, chain([call.arguments.encode()])
            number = _insert(database, "calls", *values, *more)
            for turn, token_ids, history_key, thoughts, call_ids in turns:
                own = {k: v for k, v in turn.settings.items() if k in _OF_ONE_TURN}
                shared = {k: v for k, v in turn.settings.items() if k not in own}
                _insert(
                    database,
                    "turns",
                    *(session, number, turn.parent, turn.start, turn.end, history_key),
                    *(json.dumps(call_ids), turn.completion.finish_reason),
                    *(chain(chains.pieces_of(token_ids)), chain(chains.pieces_of(thoughts))),
                    chain([json.dumps(each).encode() for each in (shared, own)]),
                    msgspec.msgpack.encode(turn.completion.to_dict()),
                )

    def candidates(self, session: int, history_key: bytes) -> list[Candidate]:
        """Those that nothing goes on from yet come first, and then the newest."""
        with self._reading() as database:
            return [*map(Candidate._make, database.execute(_CANDIDATES, (session, history_key)))]

    def pieces(self, chain: int) -> list[bytes]:
        with self._reading() as database:
            return chains.read(database, chain)

    def earlier_attempt(
        self, session: int, attempt: Attempt
    ) -> tuple[Call, list[Completion]] | None:
        """The newest call that this attempt repeats, with its samples."""
        calls = (
            "SELECT number, response_id, created, idempotency_key, warnings FROM calls "
            "WHERE session = ? AND body_key = ? ORDER BY number DESC"
        )
        turns = "SELECT start, token_ids, completion FROM turns WHERE call = ? ORDER BY number"
        with self._reading() as database:
            rows = database.execute(calls, (session, attempt.body_key)).fetchall()
            for number, response_id, created, key, warnings in rows:
                if attempt.repeats(attempt.body_key, key):
                    completions = []
                    for start, chain, record in database.execute(turns, [number]).fetchall():
                        token_ids = chains.numbers_in(chains.read(database, chain))
                        completions.append(done := _completion(record))
                        done.prompt_token_ids, done.token_ids = token_ids[:start], token_ids[start:]
                    return Call(response_id, created, attempt, json.loads(warnings)), completions
        return None

    def messages_through(self, session: int, response_id: str) -> list[Any] | None:
        query = "SELECT messages FROM calls WHERE response_id = ? AND session = ?"
        with self._reading() as database:
            row = database.execute(query, (response_id, session)).fetchone()
            return [*map(json.loads, chains.read(database, row[0]))] if row and row[0] else None

    def summaries(self, after: str, limit: int) -> list[dict[str, Any]]:
        """In the order of their ids."""
        with self._reading() as database:
            rows = database.execute(_SUMMARIES, (after, limit)).fetchall()
        return [dict(zip(("id", "created", "reward", "turns"), row, strict=True)) for row in rows]

    def read(self, session_id: str) -> dict[str, Any]:
        """The session with its trajectories, as plain data."""
        query = (
            "SELECT turns.number, parent, start, end, completion, settings, response_id, token_ids "
            "FROM turns JOIN calls ON calls.number = call WHERE turns.session = ? ORDER BY 1"
        )
        with self._reading() as database:
            session = _existing(database, session_id)
            about = "SELECT reward FROM sessions WHERE number = ?"
            [reward] = database.execute(about, [session]).fetchone()
            rows, tree = database.execute(query, [session]).fetchall(), TurnTree()
            parents, decoded = {row[1] for row in rows}, cache(json.loads)
            for number, parent, start, end, record, settings, response_id, token_ids in rows:
                shared, own = map(decoded, chains.read(database, settings))
                done = _completion(record)
                tree.turns[number] = Turn(parent, start, end, done, shared | own, response_id)
                if number not in parents:
                    tree.leaves[number] = chains.numbers_in(chains.read(database, token_ids))
        head = {"format_version": FORMAT_VERSION, "id": session_id, "reward": reward}
        return head | {"trajectories": [*map(vars, tree.trajectories())]}

    def set_reward(self, session_id: str, reward: float | None) -> None:
        with self._writing() as database:
            update = "UPDATE sessions SET reward = ? WHERE number = ?"
            database.execute(update, (reward, _existing(database, session_id)))

    def delete(self, session_id: str) -> None:
        with self._writing() as database:
            session = _existing(database, session_id)
            database.execute("DELETE FROM sessions WHERE number = ?", [session])

    def _pragma(self, name: str) -> int:
        return int(self._database.execute(f"PRAGMA {name}").fetchone()[0])

    def _check_format(self, may_be_new: bool) -> None:
        if may_be_new and not self._database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return
        if self._pragma("application_id") != _APPLICATION_ID:
            raise StorageError(f"{self._where} is not a file of Endstop's sessions. Give another.")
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


def _number_of(database: sqlite3.Connection, session_id: str) -> int | None:
    row = database.execute("SELECT number FROM sessions WHERE id = ?", [session_id]).fetchone()
    return row[0] if row else None


def _existing(database: sqlite3.Connection, session_id: str) -> int:
    if (number := _number_of(database, session_id)) is None:
        raise NoSessionError(f"There is no session {quote(session_id)}.")
    return number


def _insert(database: sqlite3.Connection, table: str, *values: Any) -> int | None:
    """A row with the next number, and then these values."""
    return database.execute(
        f"INSERT INTO {table} VALUES (NULL{', ?' * len(values)})", values
    ).lastrowid


def _completion(record: bytes) -> Completion:
    return Completion(**msgspec.msgpack.decode(record))
