"""`SessionStore`: the calls and turns of sessions, written and found again."""

import json
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec

from endstop.contract.completion import Completion
from endstop.contract.errors import EndstopError
from endstop.contract.names import quote
from endstop.sessions import chains
from endstop.sessions.database import Database
from endstop.sessions.turns import FORMAT_VERSION, Turn, TurnTree

# The other settings are stored once.
_OF_ONE_TURN = ("max_tokens", "min_tokens", "seed", "routed_experts_start")
_SUMMARIES = """
SELECT id, created, reward, (SELECT count(*) FROM turns WHERE session = sessions.number)
FROM sessions WHERE id > ? ORDER BY id LIMIT ?
"""
_CANDIDATES = """
SELECT turns.number, start, finish_reason, call_ids, token_ids, thoughts, arguments
FROM turns JOIN calls ON calls.number = call
WHERE turns.number IN (
    SELECT number FROM turns WHERE session = :session AND history_key = :key UNION
    SELECT number FROM turns WHERE session = :session AND key_with_stop = :key
)
ORDER BY EXISTS (SELECT 1 FROM turns AS later WHERE later.parent = turns.number), turns.number DESC
"""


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
    history_keys: list[bytes | None]  # without its stop string, and with it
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


class SessionStore(Database):
    """Any thread may call it, and each method is one transaction."""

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
            for turn, token_ids, history_keys, thoughts, call_ids in turns:
                own = {k: v for k, v in turn.settings.items() if k in _OF_ONE_TURN}
                shared = {k: v for k, v in turn.settings.items() if k not in own}
                _insert(
                    database,
                    "turns",
                    *(session, number, turn.parent, turn.start, turn.end, *history_keys),
                    *(json.dumps(call_ids), turn.completion.finish_reason),
                    *(chain(chains.pieces_of(token_ids)), chain(chains.pieces_of(thoughts))),
                    chain([json.dumps(each).encode() for each in (shared, own)]),
                    msgspec.msgpack.encode(turn.completion.to_dict()),
                )

    def candidates(self, session: int, history_key: bytes) -> list[Candidate]:
        """Those that nothing goes on from yet come first, and then the newest."""
        with self._reading() as database:
            rows = database.execute(_CANDIDATES, {"session": session, "key": history_key})
            return [*map(Candidate._make, rows)]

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
        return head | {"trajectories": [each.to_dict() for each in tree.trajectories()]}

    def set_reward(self, session_id: str, reward: float | None) -> None:
        with self._writing() as database:
            update = "UPDATE sessions SET reward = ? WHERE number = ?"
            database.execute(update, (reward, _existing(database, session_id)))

    def delete(self, session_id: str) -> None:
        with self._writing() as database:
            session = _existing(database, session_id)
            database.execute("DELETE FROM sessions WHERE number = ?", [session])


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
