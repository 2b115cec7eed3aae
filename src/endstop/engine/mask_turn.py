"""The time that one step gives to grammars' masks."""

import time
from collections.abc import Iterable

from endstop.grammar.budget import SEQUENCE_TURN_SECONDS, STEP_TURN_SECONDS
from endstop.grammar.cursor import GrammarCursor


class MaskTurn:
    """A mask that is not ready in its turn is carried on in the next step."""

    def __init__(self) -> None:
        self._seconds_left = STEP_TURN_SECONDS
        self._is_ready: dict[GrammarCursor, bool] = {}

    def share_among(self, cursors: Iterable[GrammarCursor]) -> None:
        """Those that have cost least go first, so costly grammars wait only for each other."""
        for cursor in sorted(cursors, key=lambda cursor: cursor.matcher.work):
            self.has_mask(cursor)

    def has_mask(self, cursor: GrammarCursor | None) -> bool:
        if cursor is None:
            return True
        if self._is_ready.get(cursor, True):  # one that ran out of time gets no second turn
            start = time.monotonic()
            deadline = start + min(SEQUENCE_TURN_SECONDS, self._seconds_left)
            self._is_ready[cursor] = cursor.matcher.prepare(None, deadline)
            self._seconds_left -= time.monotonic() - start
        return self._is_ready[cursor]
