"""A constraint under `constraint_scope="answer"`: it starts when the reasoning closes."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from endstop.contract.reasoning import Phase, Place, PromptReasoning
from endstop.grammar.budget import CompileBudget
from endstop.grammar.compiled import CompiledGrammar
from endstop.grammar.ebnf import portable_ebnf
from endstop.grammar.grammar import Grammar
from endstop.grammar.leads import with_reasoning
from endstop.grammar.matcher import Matcher
from endstop.grammar.reader import read_ebnf


class AnswerGrammar(Grammar):
    """`opening` holds until it is known whether there is reasoning, and `after` once it closes."""

    def __init__(
        self, reasoning: PromptReasoning, after: CompiledGrammar, opening: CompiledGrammar | None
    ) -> None:
        super().__init__(after.vocabulary)
        self.reasoning, self.after, self.opening = reasoning, after, opening
        self.travels, self.has_schema, self.judging = after.travels, after.has_schema, after.judging
        self.verdicts, self.unenforced_keywords = after.verdicts, after.unenforced_keywords

    @cached_property
    def ebnf(self) -> str:  # type: ignore[override]
        """For a backend that sends one grammar. Its reasoning is text, and has to close."""
        budget, lead = CompileBudget(), self.opening.lead if self.opening else None
        after = read_ebnf(self.after.ebnf, budget, by_hand=False)
        return portable_ebnf(with_reasoning(after, self.reasoning.reader.closer, lead), budget)

    def matcher(self) -> Matcher:
        return _AnswerMatcher(self)

    def is_valid(self, token_ids: Sequence[int], rest: bytes) -> bool:
        place, closed_at, first = self._follow(token_ids)
        if closed_at is not None:
            answer = self.vocabulary.bytes_of(token_ids[closed_at:])
            return self.after.is_valid((), first + answer + rest)
        if self.opening is None or place.phase is Phase.REASONING:
            return False
        return self.opening.is_valid(token_ids, rest)

    def binds(self, output: Sequence[int]) -> bool:
        return self._follow(output)[0].phase is not Phase.REASONING

    def rest_after(self, output: Sequence[int]) -> Grammar | None:
        if not output:
            return self.opening
        _, closed_at, first = self._follow(output)
        # JSON never begins with whitespace, so there that can only be padding.
        has_begun = first.strip() if self.has_schema else first
        return self.after if closed_at == len(output) and not has_begun else None

    def _follow(self, token_ids: Sequence[int]) -> tuple[Place, int | None, bytes]:
        """The place after them, the count through the closer, and that token's further bytes."""
        place = self.reasoning.start
        for count, token in enumerate(token_ids, 1):
            before, (place, first) = place, self.reasoning.reader.step(place, token)
            if place.phase is Phase.ANSWER:
                return place, count if before.phase is Phase.REASONING else None, first
        return place, None, b""


class _AnswerMatcher:
    """In open reasoning it has no inner matcher, and lets the sequence end."""

    def __init__(self, grammar: AnswerGrammar) -> None:
        self._grammar, self._reader = grammar, grammar.reasoning.reader
        self._place = grammar.reasoning.start
        self._inner = grammar.opening.matcher() if grammar.opening else None

    @property
    def work(self) -> int:
        return self._inner.work if self._inner else 0

    def prepare(self, token: int | None, deadline: float) -> bool:
        return self._inner is None or self._inner.prepare(token, deadline)

    def skip_known(self, token_ids: Sequence[int]) -> int:
        return 0

    def accept_token(self, token: int) -> bool:
        place, first = self._reader.step(self._place, token)
        inner = self._inner
        if inner and not inner.accept_token(token):
            return False
        if inner is None and place.phase is Phase.ANSWER:
            inner = self._grammar.after.matcher()
            if not inner.accept_bytes(first):
                return False
        self._place, self._inner = place, None if place.phase is Phase.REASONING else inner
        return True

    def accept_bytes(self, data: bytes) -> bool:
        return self._inner is None or self._inner.accept_bytes(data)

    def is_completed(self, after: bytes = b"") -> bool:
        return self._inner is None or self._inner.is_completed(after)

    def mask(self) -> NDArray[np.uint8]:
        if self._inner:
            return self._inner.mask()
        mask = self._grammar.after.every_token.copy()
        for token, first in self._reader.closing_tokens(self._place):
            if not self._grammar.after.matcher().accept_bytes(first):
                mask[token // 8] &= ~(1 << token % 8) & 0xFF
        return mask

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._inner = self._inner and self._inner.fork()
        return twin
