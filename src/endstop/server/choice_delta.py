"""`ChoiceDelta`: the next part of one choice, whether it comes from an LLM or from the wire."""

from dataclasses import dataclass, field, replace
from typing import Any

from endstop.backends.outside.connection import NO_MASS
from endstop.contract.completion import Completion, Delta, TopLogprobs

DETAILS = ("seed", "grammar_complete", "approximate")  # what a last delta adds, where it has them


@dataclass(slots=True)
class ChoiceDelta:
    prompt_index: int
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    prompt_logprobs: list[TopLogprobs] | None = None  # each with its own token's among them

    @classmethod
    def of(cls, part: Delta | Completion) -> "ChoiceDelta":
        delta = cls(
            part.request_index,
            part.index,
            part.text,
            part.token_ids,
            part.logprobs,
            part.top_logprobs,
        )
        whole = part.completion if isinstance(part, Delta) else part
        if whole is None:
            return delta
        delta.finish_reason, delta.stop_reason = whole.finish_reason, whole.stop_reason
        delta.details = details_of(whole)
        if whole.prompt_logprobs is not None:
            scored = scored_rows(
                whole.prompt_token_ids[1:], whole.prompt_logprobs, whole.prompt_top_logprobs
            )
            delta.prompt_logprobs = scored
        return delta

    def emptied(self) -> "ChoiceDelta":
        """Just what it says of the prompt."""
        ending: dict[str, Any] = {
            "finish_reason": self.finish_reason and "length",
            "stop_reason": None,
        }
        return replace(self, text="", token_ids=[], logprobs=[], top_logprobs=None, **ending)


def details_of(source: object) -> dict[str, Any]:
    return {name: value for name in DETAILS if (value := getattr(source, name)) not in (None, [])}


def scored_rows(
    token_ids: list[int], logprobs: list[float], tops: list[TopLogprobs] | None
) -> list[TopLogprobs]:
    """For each token, the top logprobs and then its own. JSON has no minus infinity."""
    rows = zip(token_ids, logprobs, tops or [{}] * len(token_ids), strict=True)
    return [top | {token: max(logprob, NO_MASS)} for token, logprob, top in rows]


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def wire_prompt_logprobs(rows: list[TopLogprobs]) -> list[Any]:
    """vLLM's layout, where the first token has none."""
    return [
        None,
        *({str(token): {"logprob": value} for token, value in row.items()} for row in rows),
    ]
