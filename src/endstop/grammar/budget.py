"""The limits on a grammar's work. Counts are the same on any machine."""

import math
import time

from endstop.contract.errors import SamplingError

MAX_SYMBOLS = 500_000  # names, literals and operators, once a regex or a schema is EBNF
MAX_NESTING = 100  # groups inside groups
MAX_BYTE_WORK = 100_000  # parser operations to find where one state leads
MAX_TOKEN_WORK = 2_000_000  # the same for all the new states of one token's mask
MAX_WIDE_CLASSES = 10_000  # places that take most words, in a grammar that XGrammar is to compile
MAX_MACRO_MASK_SECONDS = 0.25  # of CPU, for a grammar that XGrammar runs and so is not counted

# How long grammars hold up others. These decide when work is done, and never a result.
SEQUENCE_TURN_SECONDS = 0.02  # one sequence's mask, in one step of the embedded engine
STEP_TURN_SECONDS = 0.1  # all the masks of one step
LOOP_TURN_SECONDS = 0.005  # one sample's check, on an event loop

_SECONDS_BETWEEN_PAUSES = 0.0005


class OutOfTime(Exception):
    """The turn is over. What was worked out is kept, so the same call gets further next time."""


class CompileBudget:
    """Counts a grammar's symbols as they are read, in a thread beside the running requests."""

    def __init__(self) -> None:
        self._symbols = 0
        self._next_pause = 0.0

    def count_symbol(self) -> None:
        self._symbols += 1
        if self._symbols > MAX_SYMBOLS:
            raise ValueError(f"it has more than {MAX_SYMBOLS:,} symbols. Make it smaller.")
        self.pause()

    def pause(self) -> None:
        """Without this, an engine's thread would wait 5 ms for the GIL after each tensor call."""
        if time.monotonic() > self._next_pause:
            time.sleep(0)
            self._next_pause = time.monotonic() + _SECONDS_BETWEEN_PAUSES


class TokenBudget:
    """The work done for one token. It may be spread over several turns."""

    def __init__(self) -> None:
        self.spent = self._spent_before_byte = 0
        self.begin_turn(math.inf)

    def begin_turn(self, seconds: float) -> None:
        """They count from the first new state, so that each turn gets further than the last."""
        self._seconds, self._deadline = seconds, math.inf

    def check_turn(self) -> None:
        if self._seconds <= 0 or time.monotonic() > self._deadline:
            raise OutOfTime

    def begin_byte(self) -> None:
        """A turn ends only here, so the work for one byte has a limit of its own."""
        self.check_turn()
        if self._deadline == math.inf:
            self._deadline = time.monotonic() + self._seconds
        self._spent_before_byte = self.spent

    def spend(self, operations: int) -> None:
        self.spent += operations
        if self.spent - self._spent_before_byte > MAX_BYTE_WORK:
            raise too_costly(f"{MAX_BYTE_WORK:,} parser operations for one byte")
        if self.spent > MAX_TOKEN_WORK:
            raise too_costly(f"{MAX_TOKEN_WORK:,} parser operations for one token")


def too_costly(limit: str) -> SamplingError:
    return SamplingError(
        f"The grammar needs more than {limit}. Make it smaller, or let it match in fewer ways."
    )
