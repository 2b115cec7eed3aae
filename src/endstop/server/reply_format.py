"""`ReplyFormat`: how a route writes its reply, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from endstop.server.bodies import Streamable, StreamOptions
from endstop.server.choice_delta import ChoiceDelta
from endstop.server.errors import error_json

Event = dict[str, Any]
Encode = Callable[[Any], bytes]
_DONE = b"data: [DONE]\n\n"


class ReplyHead(NamedTuple):
    """What names a reply."""

    model: str
    reply_id: str
    created: int

    def naming(self, lora: str | None) -> "ReplyHead":
        """A reply's model is the adapter that made it, if one did."""
        return self._replace(model=lora or self.model)


class ReplyFormat(ABC):
    """One reply, with its count of tokens."""

    prompt_tokens = completion_tokens = 0
    is_chat = False

    @abstractmethod
    def whole(self, deltas: Iterable[ChoiceDelta]) -> dict[str, Any]:
        """The reply that is not streamed. Each choice has one delta."""

    @abstractmethod
    def events(self, delta: ChoiceDelta, encode: Encode) -> bytes:
        """The next part of a stream."""

    @abstractmethod
    def ending(self, encode: Encode) -> bytes:
        """What follows the last delta."""

    @abstractmethod
    def failure(self, error: Exception) -> bytes:
        """How a stream ends when it fails."""


class ChoicesFormat(ReplyFormat):
    """OpenAI's and vLLM's, where a chunk of a stream has the shape of a whole reply."""

    def __init__(self, body: Streamable, prompts: Sequence[Sequence[int]]) -> None:
        self._options, self._prompts = body.stream_options or StreamOptions(), prompts
        self._always_counts = self._options.continuous_usage_stats
        self.prompt_tokens = sum(map(len, prompts))
        self._tokens_sent: Counter[tuple[int, int]] = Counter()  # by prompt and sample

    @abstractmethod
    def write(self, deltas: Iterable[ChoiceDelta], streamed: bool = True) -> dict[str, Any]:
        """A chunk of a stream, or a whole reply less its usage."""

    def whole(self, deltas: Iterable[ChoiceDelta]) -> dict[str, Any]:
        return self._with_usage(self.write(deltas, streamed=False))

    def events(self, delta: ChoiceDelta, encode: Encode) -> bytes:
        before, event = self.completion_tokens, self.write([delta])
        if self._always_counts:  # as in vLLM, each choice has a count of its own
            choice, prompt = (delta.prompt_index, delta.index), self._prompts[delta.prompt_index]
            self._tokens_sent[choice] += self.completion_tokens - before
            event["usage"] = usage(len(prompt), self._tokens_sent[choice])
        return b"data: " + encode(event) + b"\n\n"

    def ending(self, encode: Encode) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return b"data: %s\n\n%s" % (encode(self._with_usage(self.write([]))), _DONE)

    def failure(self, error: Exception) -> bytes:
        return b"data: %s\n\n%s" % (error_json(error).encode(), _DONE)

    def _with_usage(self, reply: dict[str, Any]) -> dict[str, Any]:
        return reply | {"usage": usage(self.prompt_tokens, self.completion_tokens)}


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"total_tokens": prompt_tokens + completion_tokens}
