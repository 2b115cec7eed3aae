"""What the suite is run on: an `LLM`, or a server as it is."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from endstop.checkpoint import Checkpoint
from endstop.contract.completion import Completion
from endstop.contract.errors import ApproximateWarning, EndstopError
from endstop.contract.request import Request
from endstop.diagnose.case import Trial
from endstop.diagnose.probe import CONTEXT
from endstop.llm import LLM
from endstop.server.bodies import CompletionDerenderBody
from endstop.server.derender import derender
from endstop.server.render import Policy, Renderer

Settings = Mapping[str, Any]


@dataclass
class Answer:
    """One sample. A field is `None` where a server does not report it."""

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
    """What the contract suite sends its cases to."""

    checkpoint: Checkpoint
    tells_stop_reason: bool
    approximate: list[str]  # what it declared for the last request
    curl: str  # a command that repeats the last request

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]: ...
    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer: ...
    def derender(self, trial: Trial, streamed: bool) -> str: ...


def derendered_text(
    post: Callable[[dict[str, Any]], Any],
    model: str | None,
    token_ids: list[int],
    settings: Settings,
    streamed: bool,
) -> str:
    """The text that a derender route, reached through `post`, makes of these ids."""
    text, state = "", None
    shared = {"model": model, "completion_request": {"model": model, "prompt": [0], **settings}}
    steps = [[token] for token in token_ids] if streamed else [token_ids]
    for number, step in enumerate(steps, 1):
        finish_reason = "stop" if number == len(steps) else None
        choice = {"index": 0, "token_ids": step, "finish_reason": finish_reason}
        generated = {"request_id": "check", "choices": [choice]}
        own = {"stream": True, "generate_chunk": generated, "stream_state": state}
        reply = post(shared | (own if streamed else {"generate_responses": [generated]}))
        state = reply.get("stream_state")
        text += "".join(each["text"] for each in reply.get("chunk", reply)["choices"])
    return text


@dataclass
class ThroughEndstop:
    """An `LLM` as the contract suite's subject."""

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

    def derender(self, trial: Trial, streamed: bool) -> str:
        """The engine generates the ids, and the server's own derender code reads them."""
        renderer = Renderer(self.checkpoint, CONTEXT, Policy())

        def post(body: dict[str, Any]) -> Any:
            return derender(renderer, "", CompletionDerenderBody(**body))

        asked = trial.prompt, trial.settings
        answer = self.ask_streamed(*asked) if streamed else self.ask(*asked)[0]
        return derendered_text(post, None, answer.token_ids or [], trial.settings, streamed)

    def _answer(self, result: Completion | EndstopError) -> Answer:
        if isinstance(result, EndstopError):
            raise result
        self.approximate = result.approximate
        told = {k: v for k, v in result.to_dict().items() if k in Answer.__annotations__}
        return Answer(**told, token_count=len(result.token_ids))
