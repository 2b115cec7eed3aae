"""What the suite questions: an `LLM`, or a server as it is."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from endstop.checkpoint import Checkpoint
from endstop.contract.completion import Completion
from endstop.contract.errors import ApproximateWarning, EndstopError
from endstop.contract.request import Request
from endstop.contract.stop_matcher import StopMatcher
from endstop.llm import LLM

Settings = Mapping[str, Any]


class LeftOutError(Exception):
    """The case cannot be put to this subject."""


@dataclass
class Answer:
    """One sample. A field is `None` where a server does not tell."""

    text: str
    finish_reason: str | None
    token_count: int | None = None
    token_ids: list[int] | None = None
    stop_reason: str | int | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[Any, float]] | None = None
    prompt_logprobs: list[float] | None = None
    seed: int | None = None


class Subject(Protocol):
    checkpoint: Checkpoint
    tells_stop_reason: bool
    approximate: list[str]  # what it declared of the last question
    curl: str  # a command that asks the last question again

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]: ...
    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer: ...
    def derender(self, token_ids: list[int], settings: Settings, streamed: bool) -> str: ...


@dataclass
class ThroughEndstop:
    llm: LLM
    tells_stop_reason: bool = True
    approximate: list[str] = field(default_factory=list)
    curl: str = ""

    def __post_init__(self) -> None:
        self.checkpoint = self.llm.checkpoint

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]:
        requests = [Request(prompt, settings)] * repeats
        with warnings.catch_warnings(action="ignore", category=ApproximateWarning):
            results = self.llm.generate(requests, return_exceptions=True)
        return list(map(self._answer, results))

    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer:
        with warnings.catch_warnings(action="ignore", category=ApproximateWarning):
            deltas = list(self.llm.stream(Request(prompt, settings)))
        assert deltas[-1].completion is not None
        answer = self._answer(deltas[-1].completion)
        answer.text = "".join(delta.text for delta in deltas)
        answer.token_ids = [token for delta in deltas for token in delta.token_ids]
        answer.token_count = len(answer.token_ids)
        answer.logprobs = [logprob for delta in deltas for logprob in delta.logprobs or ()]
        return answer

    def derender(self, token_ids: list[int], settings: Settings, streamed: bool) -> str:
        matcher = StopMatcher(self.checkpoint, settings)
        steps = [[token] for token in token_ids] if streamed else [token_ids]
        return "".join(map(matcher.feed, steps)) + matcher.abort()

    def _answer(self, result: Completion | EndstopError) -> Answer:
        if isinstance(result, EndstopError):
            raise result
        self.approximate = result.approximate
        told = {
            name: value
            for name, value in result.to_dict().items()
            if name in Answer.__annotations__
        }
        return Answer(**told, token_count=len(result.token_ids))
