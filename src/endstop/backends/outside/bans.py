"""Checks an engine's tokens against the contract's bans: grammar, bad words and `min_tokens`."""

import numpy as np
from numpy.typing import NDArray

from endstop.backends.protocol import Job
from endstop.contract.errors import ALL_BANNED, SamplingError
from endstop.grammar.cursor import Turns


class Bans:
    """A sample's output so far, and which tokens may come next."""

    def __init__(self, job: Job, vocab_size: int) -> None:
        self.output = list(job.sample.output_token_ids)
        self.rejected: list[int] = []  # the banned tokens that came for the next position
        self._sample = job.sample
        self.vocab_size = vocab_size
        self._cursor = job.grammar.cursor(job.sample) if job.grammar else None
        self._are_over = self._bans_no_more()

    def take(self, token_ids: list[int]) -> int:
        """Add tokens to the output up to the first banned one, and return how many that was."""
        if self._are_over:
            self.output += token_ids
            return len(token_ids)
        before, rejected = len(self.output), []
        for token in token_ids:
            if not self._advance(token):
                rejected.append(token)
                break
            self.output.append(token)
        self.rejected[:] = rejected if len(self.output) > before else self.rejected + rejected
        self._are_over = self._bans_no_more()
        return len(self.output) - before

    async def take_in_turns(self, token_ids: list[int]) -> int:
        """`take`, while the event loop's other tasks run. `allowed` is then quick too."""
        if self._cursor is None:
            return self.take(token_ids)
        matcher, turns = self._cursor.matcher, Turns()
        for kept, token in enumerate(token_ids):
            if token in self._sample.ending_ids:
                await turns.prepare(matcher, None)
            elif 0 <= token < self.vocab_size:
                await turns.prepare(matcher, token)
            if not self.take([token]):
                await turns.prepare(matcher, None)
                return kept
        return len(token_ids)

    def allowed(self) -> NDArray[np.bool_]:
        """The tokens that may come next: [vocabulary]."""
        mask = np.ones(self.vocab_size, np.bool_)
        if self._cursor:
            mask &= self._cursor.allowed(self._sample.may_stop(self.output))[: self.vocab_size]
        mask[self._sample.banned_after(self.output)] = False
        if not mask.any():
            raise SamplingError(ALL_BANNED)
        return mask

    def _bans_no_more(self) -> bool:
        sample = self._sample
        return not (self._cursor or sample.bad_word_ids) and sample.may_stop(self.output)

    def _advance(self, token: int) -> bool:
        if self._sample.forced_token_ids:  # a banned one is scored all the same
            if self._cursor and len(self.output) + 1 < self._sample.max_tokens:
                self._cursor.consume(token)
            return True
        if token in self._sample.banned_after(self.output):
            return False
        if self._cursor is None or not 0 <= token < self.vocab_size:  # the builder reports those
            return True
        if token in self._sample.ending_ids:
            return bool(self.allowed()[token])
        return self._cursor.try_consume(token)
