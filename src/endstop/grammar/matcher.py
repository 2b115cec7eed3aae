"""One sequence's place in a grammar, whatever its stop set."""

import copy
import math
import time
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from endstop.contract.errors import SamplingError
from endstop.grammar.automaton import STRIDE, Automaton
from endstop.grammar.budget import OutOfTime, TokenBudget


class Matcher(Protocol):
    """Its methods raise `SamplingError` when the grammar is past its budget."""

    @property
    def work(self) -> int:
        """How much the next token has cost so far."""

    def prepare(self, token: int | None, deadline: float) -> bool:
        """Do the work for this token, or for the mask, until the deadline. True if it is done."""

    def skip_known(self, token_ids: Sequence[int]) -> int:
        """From the start, move past the tokens that an earlier matcher went through."""

    def accept_token(self, token: int) -> bool: ...

    def accept_bytes(self, data: bytes) -> bool:
        """Move on by the last bytes of a token."""

    def is_completed(self, after: bytes = b"") -> bool: ...

    def mask(self) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""

    def fork(self) -> Self: ...


class AutomatonMatcher:
    """The matcher of every grammar without XGrammar's macros."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._state = self._stride_start = automaton.start
        self._stride: tuple[int, ...] = ()
        self._mask: NDArray[np.uint8] | None = None
        self._budget = TokenBudget()
        self._failure: SamplingError | None = None

    @property
    def work(self) -> int:
        return self._budget.spent

    def prepare(self, token: int | None, deadline: float) -> bool:
        self._budget.begin_turn(deadline - time.monotonic())
        try:
            if token is None:
                self.mask()
            else:
                self._automaton.after_token(self._state, token, self._budget)
        except OutOfTime:
            return False
        except SamplingError as error:
            self._failure = error  # for the call that needs this work to raise
        finally:
            self._budget.begin_turn(math.inf)
        return True

    def skip_known(self, token_ids: Sequence[int]) -> int:
        done = 0
        while end := self._automaton.stride(self._state, (*token_ids[done : done + STRIDE],), None):
            self._state = self._stride_start = end
            done += STRIDE
        return done

    def accept_token(self, token: int) -> bool:
        if self._failure:
            raise self._failure
        state = self._automaton.after_token(self._state, token, self._budget)
        if state is None:
            return False
        self._stride += (token,)
        if len(self._stride) == STRIDE:
            state = self._automaton.stride(self._stride_start, self._stride, state) or state
            self._stride_start, self._stride = state, ()
        self._state, self._mask, self._budget = state, None, TokenBudget()
        return True

    def accept_bytes(self, data: bytes) -> bool:
        state = self._automaton.after_bytes(self._state, data, self._budget)
        if state is not None:
            self._state = self._stride_start = state
            self._stride, self._mask = (), None
        return state is not None

    def is_completed(self, after: bytes = b"") -> bool:
        state = self._automaton.after_bytes(self._state, after, self._budget)
        return state is not None and self._automaton.moves(state, self._budget).is_complete

    def mask(self) -> NDArray[np.uint8]:
        if self._failure:
            raise self._failure
        if self._mask is None:
            self._mask = self._automaton.mask(self._state, self._budget)
        return self._mask

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._budget = TokenBudget()
        return twin
