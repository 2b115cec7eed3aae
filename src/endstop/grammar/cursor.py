"""One sequence's place in a grammar, under that sequence's own stop set."""

import asyncio
import copy
import time

import numpy as np
from numpy.typing import NDArray

from endstop.contract.errors import SamplingError
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.budget import LOOP_TURN_SECONDS
from endstop.grammar.matcher import Matcher


class Turns:
    """Lets an event loop's other tasks run while a matcher works."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + LOOP_TURN_SECONDS

    async def prepare(self, matcher: Matcher, token: int | None) -> None:
        """Afterwards that token, or else the mask, takes the matcher no time."""
        while not matcher.prepare(token, self._deadline):
            await asyncio.sleep(0)
            self._deadline = time.monotonic() + LOOP_TURN_SECONDS


class GrammarCursor:
    """Gives the tokens that may come next, and moves on by one."""

    def __init__(self, matcher: Matcher, vocabulary: Vocabulary, sample: Sample) -> None:
        self.matcher = matcher
        self._vocabulary = vocabulary
        self._stop_set = sorted(sample.stop_set)
        self._ending_ids = np.array(sorted(sample.ending_ids), dtype=np.int64)

    def allowed(self, may_stop: bool) -> NDArray[np.bool_]:
        """The tokens that may come next: [vocabulary]. `may_stop` is false within `min_tokens`."""
        bits = np.unpackbits(self.matcher.mask(), bitorder="little")
        allowed = bits[: self._vocabulary.vocab_size].view(np.bool_)
        needed_as_text = self._ending_ids[allowed[self._ending_ids]]
        allowed[self._ending_ids] = False
        satisfied = self.matcher.is_completed()
        if allowed.any():
            allowed[self._stop_set] = satisfied and may_stop
        elif satisfied and len(self._ending_ids):
            allowed[self._ending_ids] = True
        elif len(needed_as_text):
            raise SamplingError(
                f"The grammar can go on only with token id {', '.join(map(str, needed_as_text))}, "
                "which is in the stop set. Change the grammar or stop_token_ids."
            )
        else:
            raise SamplingError("The grammar allows no next token, not even a stop. Change it.")
        return allowed

    def fork(self) -> "GrammarCursor":
        twin = copy.copy(self)
        twin.matcher = self.matcher.fork()
        return twin

    def try_consume(self, token: int) -> bool:
        """Move on by a token that is not a stop id, if the grammar allows it."""
        return bool(self._vocabulary.token_bytes[token] and self.matcher.accept_token(token))

    def consume(self, token: int) -> None:
        if not self.try_consume(token):
            raise SamplingError(f"The grammar does not allow token id {token} here.")
