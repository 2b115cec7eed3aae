"""One sample's state inside the engine."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

from endstop.contract.completion import TopLogprobs
from endstop.contract.errors import SamplingError
from endstop.contract.model_input import PAGE_TOKENS
from endstop.contract.sample import Sample
from endstop.contract.stop_automaton import stop_automaton
from endstop.contract.vocabulary import Vocabulary
from endstop.engine.lora import LoraLayers
from endstop.engine.mask_turn import MaskTurn
from endstop.grammar.cursor import GrammarCursor
from endstop.grammar.grammar import Grammar
from endstop.sampling.row import Row


class Tokens:
    """Token ids, and the cache that a runner has built for the first `computed` of them."""

    lora: LoraLayers | None = None

    def __init__(self, token_ids: list[int], root_key: bytes = b"") -> None:
        self.token_ids, self.root_key = token_ids, root_key
        self.drop_cache()

    @property
    def prompt_length(self) -> int:
        return len(self.token_ids)

    def drop_cache(self) -> None:
        self.computed = 0
        self.pages: list[int] = []
        self.page_keys: list[bytes] = []  # of its first pages, those that others may share
        self.native_cache: Any = None

    def slots(self, start: int, stop: int) -> list[int]:
        """Where these positions are in the cache."""
        pages = self.pages
        return [
            pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(start, stop)
        ]


_Of = TypeVar("_Of", bound=Tokens, covariant=True)


@dataclass
class Span(Generic[_Of]):
    """Positions `start` to `stop` of a sequence, with logits wanted from `first_logit` on.

    The last positions are those of `draft`, which are not in the sequence yet.
    """

    sequence: _Of
    start: int
    stop: int
    first_logit: int
    draft: list[int] = field(default_factory=list)

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.start : self.stop] + self.draft

    @property
    def logit_count(self) -> int:
        return self.stop - self.first_logit

    @property
    def reaches_the_end(self) -> bool:
        return self.stop >= len(self.sequence.token_ids)


Spans = list[Span[Any]]


class Sequence(Tokens):
    """One sample in the engine: its tokens, its grammar state and its stop state."""

    def __init__(
        self,
        sample: Sample,
        grammar: Grammar | None,
        vocabulary: Vocabulary,
        lora: LoraLayers | None = None,
    ) -> None:
        self.sample, self.root_key = sample, sample.model_input.root_key
        self.lora, self.priority = lora, sample.params.priority
        self.drop_cache()
        self.output_token_ids = list(sample.output_token_ids)
        self.cursor = grammar.cursor(sample) if grammar else None
        self.started_at: float | None = None  # when it was first scheduled
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[TopLogprobs] = []
        self.stop_state, automaton = 0, stop_automaton(sample.params.stop)
        for token in sample.output_token_ids:
            for byte in vocabulary.token_bytes[token]:
                self.stop_state = automaton.step(self.stop_state, byte)

    @cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        """Made at first use, so that samples in the queue hold no copy of their prompt."""
        return [*self.sample.prompt_token_ids, *self.sample.output_token_ids]

    @property
    def prompt_length(self) -> int:
        return len(self.sample.prompt_token_ids)

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still wanted."""
        if self.sample.params.prompt_logprobs is not None and not self.output_token_ids:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1

    def rows(self, draft: list[int], turn: MaskTurn) -> list[Row]:
        """What the sampler needs for the next token, and for the one after each drafted token.

        They stop early at a drafted token that could not be kept, or whose mask takes too long.
        """
        rows = [self._row(self.output_token_ids, self.cursor)]
        cursor = self.cursor.fork() if self.cursor and draft else None
        with suppress(SamplingError):  # a dead end matters only if the sequence really gets there
            for token in draft:
                is_banned = token in rows[-1].banned and not self.sample.forced_token_ids
                if token in self.sample.ending_ids or is_banned:
                    break
                if cursor and not (cursor.try_consume(token) and turn.has_mask(cursor)):
                    break
                rows.append(self._row(self.output_token_ids + draft[: len(rows)], cursor))
        return rows

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        self.output_token_ids.append(token)
        if self.cursor and token not in self.sample.ending_ids:
            self.cursor.consume(token)

    def forget_prompt_logprobs(self) -> None:
        """New lists, since a fork or a delivered chunk may share the old ones."""
        self.prompt_logprobs, self.prompt_top_logprobs = [], []

    def fork(self) -> Self:
        """The same tokens and grammar state, with no cache."""
        child = copy.copy(self)
        Tokens.__init__(child, list(self.token_ids), self.root_key)
        child.output_token_ids = list(self.output_token_ids)
        child.cursor = self.cursor and self.cursor.fork()
        return child

    def _row(self, output: list[int], cursor: GrammarCursor | None) -> Row:
        sample = self.sample
        return Row(
            params=sample.params,
            seed=sample.params.seed or 0,
            position=len(output),
            prompt_token_ids=sample.prompt_token_ids,
            output_token_ids=output,
            banned=sample.banned_after(output),
            allowed=cursor.allowed(sample.may_stop(output)) if cursor else None,
            forced=sample.forced_at(len(output)),
        )
