"""`Grammar`: what a backend can ask of a request's constraint. It covers the whole output."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

from endstop.contract.errors import SamplingError
from endstop.contract.sample import Sample
from endstop.contract.support import Verdict
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.cursor import GrammarCursor, Turns
from endstop.grammar.matcher import Matcher
from endstop.off_loop import LARGE, off_loop


class Grammar(ABC):
    """A constraint that is ready to run."""

    ebnf: str  # for engines that compile grammars themselves
    travels: bool  # one that does not is upheld by the client's check of each token
    verdicts: list[Verdict]  # whatever the backend
    unenforced_keywords: list[str]
    has_schema: bool

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.judging: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
        self.judging = WeakValueDictionary()

    @abstractmethod
    def matcher(self) -> Matcher:
        """One that is at the start of the output."""

    @abstractmethod
    def is_valid(self, token_ids: Sequence[int], rest: bytes) -> bool:
        """Whether an output that the matcher accepts, tokens and then bytes, is a valid answer."""

    def binds(self, output: Sequence[int]) -> bool:
        """Whether it bans ordinary tokens after this output."""
        return True

    def rest_after(self, output: Sequence[int]) -> "Grammar | None":
        """What an engine is given to go on from this output. Its grammars can't begin midway."""
        return None if output else self

    async def catch_up(self, token_ids: Sequence[int]) -> None:
        """Go through an earlier output in turns, so that `cursor` then takes no time."""
        matcher, turns = self.matcher(), Turns()
        for token in token_ids[matcher.skip_known(token_ids) :]:
            await turns.prepare(matcher, token)
            if not matcher.accept_token(token):
                return

    def cursor(self, sample: Sample) -> GrammarCursor:
        """A cursor positioned after the sample's output so far."""
        cursor = GrammarCursor(self.matcher(), self.vocabulary, sample)
        for token in sample.output_token_ids[cursor.matcher.skip_known(sample.output_token_ids) :]:
            cursor.consume(token)
        return cursor

    async def judge(self, token_ids: Sequence[int], cut_bytes: int) -> bool:
        """`is_satisfied_by`, off the event loop if it may be slow, as any validation may be."""
        size = LARGE if self.has_schema else len(token_ids)
        # One output at a time, so that a slow schema takes one thread and leaves the others.
        async with self.judging.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            return await off_loop(partial(self.is_satisfied_by, token_ids, cut_bytes), size)

    def is_satisfied_by(self, token_ids: Sequence[int], cut_bytes: int) -> bool:
        """Whether the tokens, less their last `cut_bytes` bytes, satisfy the grammar."""
        whole, rest = list(token_ids), b""
        while cut_bytes > 0:
            data = self.vocabulary.token_bytes[whole.pop()]
            rest, cut_bytes = data[: max(0, len(data) - cut_bytes)], cut_bytes - len(data)
        matcher = self.matcher()
        try:
            unread = whole[matcher.skip_known(whole) :]
            if not (all(map(matcher.accept_token, unread)) and matcher.is_completed(rest)):
                return False
        except SamplingError:  # past the budget: the output is kept, and not called complete
            return False
        return self.is_valid(whole, rest)
