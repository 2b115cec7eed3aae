"""One sample's state inside the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from endstop.contract.completion import TopLogprobs
from endstop.contract.sample import Sample
from endstop.sampling.row import Row

if TYPE_CHECKING:
    from endstop.grammar.compiled import Grammar


class Tokens:
    """Token ids, and the cache that a runner has built for the first `computed` of them."""

    def __init__(self, token_ids: list[int]) -> None:
        self.token_ids = token_ids
        self.computed = 0
        self.pages: list[int] = []
        self.native_cache: Any = None


_Of = TypeVar("_Of", bound=Tokens, covariant=True)


@dataclass(frozen=True)
class Span(Generic[_Of]):
    """Positions `start` to `stop` of a sequence, with logits wanted from `first_logit` on."""

    sequence: _Of
    start: int
    stop: int
    first_logit: int

    @property
    def token_ids(self) -> list[int]:
        return self.sequence.token_ids[self.start : self.stop]

    @property
    def logit_count(self) -> int:
        return self.stop - self.first_logit


Spans = list[Span[Any]]


class Sequence(Tokens):
    def __init__(self, sample: Sample, grammar: "Grammar | None") -> None:
        super().__init__([*sample.prompt_token_ids, *sample.output_token_ids])
        self.sample = sample
        self.output_token_ids = list(sample.output_token_ids)
        self.cursor = grammar.cursor(sample) if grammar else None
        self.prompt_logprobs: list[float] = []
        self.prompt_top_logprobs: list[TopLogprobs] = []

    @property
    def first_logit(self) -> int:
        """The first position whose logits are still wanted."""
        sample = self.sample
        if sample.params.prompt_logprobs is not None and not self.output_token_ids:
            return len(self.prompt_logprobs)
        return len(self.token_ids) - 1

    def next_row(self) -> Row:
        """What the sampler needs to draw the next token."""
        sample, output = self.sample, self.output_token_ids
        return Row(
            params=sample.params,
            seed=sample.params.seed or 0,
            position=len(output),
            prompt_token_ids=sample.prompt_token_ids,
            output_token_ids=output,
            banned=sample.banned_after(output),
            allowed=self.cursor.allowed(sample.may_stop(output)) if self.cursor else None,
        )

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        self.output_token_ids.append(token)
        if self.cursor and token not in self.sample.ending_ids:
            self.cursor.consume(token)
