"""What a backend is given, and what it yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from endstop.contract.completion import TopLogprobs
from endstop.contract.params import SamplingParams


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One sequence to generate, with everything resolved."""

    prompt_token_ids: list[int]
    params: SamplingParams  # resolved; `max_tokens` is the budget and `seed` is this sample's
    stop_set: frozenset[int]
    ending_ids: frozenset[int]
    bad_word_ids: tuple[tuple[int, ...], ...] = ()
    output_token_ids: tuple[int, ...] = ()  # what is already generated, when resuming
    request_index: int = 0
    index: int = 0

    @property
    def max_tokens(self) -> int:
        """The budget, counting the tokens already generated."""
        assert self.params.max_tokens is not None
        return self.params.max_tokens

    def may_stop(self, output: Sequence[int]) -> bool:
        """Whether the token after `output` is past `min_tokens`."""
        return len(output) >= self.params.min_tokens

    def banned_after(self, output: Sequence[int]) -> list[int]:
        """What bad words and `min_tokens` ban next. A grammar applies `min_tokens` itself."""
        banned = [
            word[-1]
            for word in self.bad_word_ids
            if len(word) == 1 or tuple(output[1 - len(word) :]) == word[:-1]
        ]
        if not self.may_stop(output) and not self.params.constraint:
            banned += self.stop_set
        return banned


@dataclass(slots=True)
class Chunk:
    """The next tokens of a sample, with one logprob each if they were asked for."""

    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    aborted: bool = False  # the engine itself gave the request up, as for a weight update

    def head(self, count: int) -> "Chunk":
        """The first `count` tokens."""
        return Chunk(
            self.token_ids[:count],
            self.logprobs and self.logprobs[:count],
            self.top_logprobs and self.top_logprobs[:count],
            extra=self.extra,
        )
