"""What a backend is given, and what it yields."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from endstop.contract.bad_words import BadWordIds
from endstop.contract.completion import TopLogprobs
from endstop.contract.lora import Lora
from endstop.contract.message import ReplyReader
from endstop.contract.model_input import ModelInput
from endstop.contract.params import SamplingParams
from endstop.contract.reasoning import PromptReasoning
from endstop.contract.replay import Experts
from endstop.contract.support import Verdict
from endstop.contract.token_columns import TokenColumns


@dataclass(frozen=True, kw_only=True, slots=True)
class Sample:
    """One sequence to generate, with everything resolved."""

    prompt_token_ids: list[int]
    params: SamplingParams  # resolved; `max_tokens` is the budget and `seed` is this sample's
    stop_set: frozenset[int]
    ending_ids: frozenset[int]
    bad_word_ids: BadWordIds = field(default=BadWordIds())
    output_token_ids: tuple[int, ...] = ()  # what is already generated, when resuming
    request_index: int = 0
    index: int = 0
    reasoning: PromptReasoning | None = field(default=None, compare=False, repr=False)  # if needed
    reply: ReplyReader | None = field(default=None, compare=False, repr=False)
    session: str | None = None  # samples that have the same one stay on one replica
    outlives_aborts: bool = False  # whether it goes on when the engine itself aborts it
    forced_token_ids: tuple[int, ...] = ()  # the whole output, to be scored and not drawn
    lora: Lora | None = None  # what `params.lora` names, while the sample is on a backend
    # Derived from the fields above. A request's samples share it, so the prompt is hashed once.
    model_input: ModelInput = field(default=ModelInput([]), compare=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.bad_word_ids) is not BadWordIds:
            object.__setattr__(self, "bad_word_ids", BadWordIds(self.bad_word_ids))
        derived = ModelInput(self.prompt_token_ids, self.params.cache_salt, self.lora)
        if derived != self.model_input:
            object.__setattr__(self, "model_input", derived)

    def with_settings(self, **settings: Any) -> Self:
        return replace(self, params=self.params.model_copy(update=settings))

    def after(self, output: Sequence[int]) -> Self:
        """With this as its output so far."""
        ids = tuple(output)
        return self if ids == self.output_token_ids else replace(self, output_token_ids=ids)

    @property
    def max_tokens(self) -> int:
        """The budget, counting the tokens already generated."""
        assert self.params.max_tokens is not None
        return self.params.max_tokens

    @property
    def first_expert_row(self) -> int:
        """The first position whose routed experts are wanted. The output's own always are."""
        return min(self.params.routed_experts_start, len(self.prompt_token_ids) - 1)

    def forced_at(self, position: int) -> int | None:
        return self.forced_token_ids[position] if position < len(self.forced_token_ids) else None

    def may_stop(self, output: Sequence[int]) -> bool:
        """Whether the token after `output` is past `min_tokens`."""
        return len(output) >= self.params.min_tokens

    def banned_after(self, output: Sequence[int]) -> list[int]:
        """What bad words and `min_tokens` ban next. A grammar applies `min_tokens` itself."""
        banned = self.bad_word_ids.banned_after(output)
        if not self.may_stop(output) and not self.params.constraint:
            banned += self.stop_set
        return banned


@dataclass(slots=True)
class Chunk(TokenColumns):
    """The next tokens of a sample, with one logprob each if they were asked for."""

    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    # Its "weight_versions" are ranges of the sample's output, which may cover earlier chunks.
    extra: dict[str, Any] = field(default_factory=dict)
    aborted: bool = False  # the engine itself aborted the request, as for a weight update
    finished: bool = False  # the backend will send nothing more for this request
    verdicts: Sequence[Verdict] = ()  # on these tokens and the later ones
    reseeded: bool = False  # from here on, the sample's own seed does not replay it
    started_at: float | None = None  # by `time.monotonic`, when it left the engine's own queue
    # Routed experts, [positions, layers, top_k], up to where the first token's own row begins.
    earlier_experts: Experts | None = None

    def set_routed_experts(self, rows: Experts) -> None:
        """`rows` end with that of the last token's draw."""
        earlier = len(rows) - len(self.token_ids)
        self.earlier_experts, self.routed_experts = rows[:earlier], list(rows[earlier:])

    def head(self, count: int) -> "Chunk":
        """The first `count` tokens. How the request ended after them no longer applies."""
        return replace(self.sliced(0, count), aborted=False, finished=False)
