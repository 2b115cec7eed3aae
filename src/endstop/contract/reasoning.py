"""Where a sequence's reasoning begins and ends.

Reasoning is open if the prompt ends inside it, or if the output begins with its opener. Only that
first block counts, and all other output is the answer. Stops, grammars and the thinking budget all
ask one `ReasoningReader`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

Piece = str | int  # of a marker: text, or the id of a control token

WHITESPACE = " \t\r\n"
MAX_LEADING_WHITESPACE = 32  # characters before an opener, or before a constrained answer
_FIRST_ID = 256  # a symbol is a byte, or this plus the id of a token that is matched by id


@dataclass(frozen=True)
class ReasoningFormat:
    """How a model family marks its reasoning."""

    opener: str = "<think>"
    closer: str = "</think>"
    before_opener: str = ""  # whitespace that the template writes there
    after_closer: str = ""  # what opens the next message, where reasoning is a message of its own
    answer_opener: str = ""


class Phase(IntEnum):
    """Which part of the output comes next."""

    UNDECIDED = 0  # the output so far may still turn out to begin with the opener
    REASONING = 1
    ANSWER = 2


class Place(NamedTuple):
    """A `ReasoningReader`'s place in one sequence."""

    phase: Phase = Phase.UNDECIDED
    matched: int = 0  # symbols of the marker that would end this phase
    spaces: int = 0  # before the opener


class ReasoningReader:
    """Follows token ids through the phases. It holds no state, so sequences share it."""

    def __init__(
        self, token_bytes: Sequence[bytes], opener: Sequence[Piece], closer: Sequence[Piece]
    ) -> None:
        self.opener, self.closer = tuple(opener), tuple(closer)
        self.ids = frozenset(piece for piece in (*opener, *closer) if isinstance(piece, int))
        self.token_bytes = token_bytes
        self._opener, self._closer = _symbols(opener), _symbols(closer)
        self._closing_tokens: dict[int, list[tuple[int, bytes]]] = {}

    def step(self, place: Place, token: int) -> tuple[Place, bytes]:
        """The place after a token. If the token closes the reasoning, also its bytes after that."""
        if place.phase is Phase.ANSWER:
            return place, b""
        symbols = (_FIRST_ID + token,) if token in self.ids else self.token_bytes[token]
        if place.phase is Phase.UNDECIDED:
            return self._towards_opener(place, symbols), b""
        closer, matched = self._closer, place.matched
        for count, symbol in enumerate(symbols, 1):
            if matched or symbol == closer[0]:
                seen = (*closer[:matched], symbol)
                while seen != closer[: len(seen)]:
                    seen = seen[1:]
                if (matched := len(seen)) == len(closer):
                    return Place(Phase.ANSWER), bytes(symbols[count:])
        return place if matched == place.matched else Place(Phase.REASONING, matched), b""

    def knows(self, token: int) -> bool:
        return 0 <= token < len(self.token_bytes)

    def has(self, place: Place) -> bool:
        """Whether a place that a client kept can be one of this reader's."""
        marker = self._opener if place.phase is Phase.UNDECIDED else self._closer
        return 0 <= place.matched < len(marker)

    def closing_tokens(self, place: Place) -> list[tuple[int, bytes]]:
        """The tokens that would close the reasoning here and go on, each with its further bytes."""
        last = self._closer[-1]
        if place.matched not in self._closing_tokens:
            everything = enumerate(self.token_bytes) if last < _FIRST_ID else ()
            steps = ((t, self.step(place, t)[1]) for t, data in everything if last in data[:-1])
            self._closing_tokens[place.matched] = [each for each in steps if each[1]]
        return self._closing_tokens[place.matched]

    def _towards_opener(self, place: Place, symbols: Sequence[int]) -> Place:
        _, matched, spaces = place
        for symbol in symbols:
            if symbol == self._opener[matched]:
                if (matched := matched + 1) == len(self._opener):
                    return Place(Phase.REASONING)
            elif not matched and spaces < MAX_LEADING_WHITESPACE and symbol in _SPACES:
                spaces += 1
            else:
                return Place(Phase.ANSWER)
        return Place(Phase.UNDECIDED, matched, spaces)


@dataclass(frozen=True)
class PromptReasoning:
    """How to read the reasoning of one prompt's samples."""

    reader: ReasoningReader
    start: Place  # at the prompt's end
    closer_ids: tuple[int, ...]  # what a thinking budget inserts

    @property
    def is_open(self) -> bool:
        return self.start.phase is Phase.REASONING


_SPACES = frozenset(WHITESPACE.encode())


def _symbols(pieces: Sequence[Piece]) -> tuple[int, ...]:
    spelled = ([_FIRST_ID + each] if isinstance(each, int) else each.encode() for each in pieces)
    return tuple(symbol for each in spelled for symbol in each)
