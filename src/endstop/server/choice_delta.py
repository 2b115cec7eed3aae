"""What replies are made of, whether it comes from an LLM or from the wire."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from endstop.backends.outside.connection import NO_MASS
from endstop.contract.completion import Completion, Delta, TopLogprobs
from endstop.contract.message import Message
from endstop.contract.replay import replay_data_in
from endstop.contract.token_columns import TokenColumns, VersionRange

# What a choice adds to OpenAI's fields, where they apply.
DETAILS = ("seed", "grammar_complete", "approximate", "logprobs_mode")


class ChoiceDelta(Struct, gc=False):
    """The next text and tokens of one choice, and at the end why it finished.

    One is made for each token of a stream, and a `Struct` is far cheaper than a dataclass.
    """

    token_ids: list[int]
    prompt_index: int
    index: int
    text: str
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    details: dict[str, Any] = {}
    prompt_logprobs: list[TopLogprobs] | None = None  # each with its own token's among them
    message: Message | None = None  # what it adds to a chat's
    version_ranges_at_end: list[VersionRange] | None = None

    @classmethod
    def of(cls, part: Delta | Completion, is_chat: bool = False) -> "ChoiceDelta":
        delta = cls(part.token_ids, part.request_index, part.index, part.text)
        delta.logprobs, delta.top_logprobs = part.logprobs, part.top_logprobs
        if is_chat:
            delta.message = part.message
        whole = part.completion if isinstance(part, Delta) else part
        if whole is None:
            # Each delta says it, since a client may close the stream before the last.
            if part.approximate:
                delta.details = details_of(part)
            if part.inserted:
                delta.details["inserted"] = part.inserted
            return delta
        delta.finish_reason, delta.stop_reason = whole.finish_reason, whole.stop_reason
        delta.details, delta.version_ranges_at_end = details_of(whole), whole.weight_versions
        delta.details |= replay_data_in(whole.extra)
        if whole.params and whole.params.thinking_budget is not None:
            delta.details["inserted"] = part.inserted  # even if empty: the budget was upheld
        if whole.prompt_logprobs is not None:
            scores = whole.prompt_logprobs, whole.prompt_top_logprobs
            scored = whole.prompt_token_ids[1:]
            rows = zip(scored, scored_rows(scored, *scores), strict=True)
            # As in vLLM, a row begins with its own token. prime-rl reads no further.
            delta.prompt_logprobs = [{token: row[token]} | row for token, row in rows]
        return delta

    @property
    def columns(self) -> TokenColumns:
        return TokenColumns(self.token_ids, self.logprobs, self.top_logprobs)

    def choice_fields(self, index: int) -> dict[str, Any]:
        """What a choice has on every route."""
        return {
            "index": index,
            "logprobs": None,
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
            **self.details,
        }

    def wire_prompt_logprobs(self) -> list[Any]:
        """vLLM's layout, where the first token has none."""
        rows = self.prompt_logprobs or ()
        return [None, *({str(t): {"logprob": value} for t, value in row.items()} for row in rows)]

    def head(self, count: int) -> "ChoiceDelta":
        """With only the first `count` tokens."""
        kept = self.columns.sliced(0, count)
        return replace(
            self, token_ids=kept.token_ids, logprobs=kept.logprobs, top_logprobs=kept.top_logprobs
        )

    def emptied(self) -> "ChoiceDelta":
        """Without its output, for a request that only echoes the prompt."""
        finish_reason = self.finish_reason and "length"
        return replace(self.head(0), text="", finish_reason=finish_reason, stop_reason=None)


def details_of(source: object) -> dict[str, Any]:
    details = {name: getattr(source, name, None) for name in DETAILS}
    if "logprobs_mode" not in (details["approximate"] or ()):
        del details["logprobs_mode"]  # it is the one that was asked for
    return {name: value for name, value in details.items() if value not in (None, [])}


def scored_rows(
    token_ids: list[int], logprobs: list[float], tops: list[TopLogprobs] | None
) -> list[TopLogprobs]:
    """For each token, the top logprobs and then its own. JSON has no minus infinity."""
    rows = zip(token_ids, logprobs, tops or [{}] * len(token_ids), strict=True)
    return [top | {token: max(logprob, NO_MASS)} for token, logprob, top in rows]


def likeliest_by_text(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Top logprobs keyed by text. Where two tokens have one text, the likelier is kept."""
    by_text: dict[str, float] = {}
    for text, logprob in pairs:
        by_text[text] = max(logprob, by_text.get(text, logprob))
    return by_text
