"""An assistant's reply, as reasoning, content and tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from endstop.contract.support import Verdict

CallStatus = Literal[
    "ok", "unknown_tool", "invalid_json", "missing_name", "malformed_structure", "unclosed_block"
]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """One attempt at a call. `raw` is its text as the model wrote it, with its markers."""

    status: CallStatus
    raw: str
    name: str | None = None
    arguments: dict[str, Any] | None = None  # None if the attempt failed
    id: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        text = json.dumps(self.arguments, ensure_ascii=False)
        text = text.encode(errors="backslashreplace").decode()  # a lone surrogate stays an escape
        function = {"name": self.name, "arguments": text}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(kw_only=True, slots=True)
class Message:
    """A reply, or in a stream the next part of one. A failed call's text stays in `content`."""

    reasoning: str = ""
    content: str = ""
    attempts: list[ToolCall] = field(default_factory=list)  # in order, failed or not

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are well formed. Their status is `ok` or `unknown_tool`."""
        return [each for each in self.attempts if each.arguments is not None]

    @property
    def failed_calls(self) -> list[ToolCall]:
        return [each for each in self.attempts if each.arguments is None]

    def to_dict(self) -> dict[str, Any]:
        """As a message of a chat history, in OpenAI's shape."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        return message


class MessageStream(Protocol):
    """Reads one sample's token ids as they come."""

    def feed(self, token_ids: Sequence[int], finish_reason: str | None = None) -> Message:
        """What these ids add to the message. The last ones come with the finish reason."""


class ReplyReader(Protocol):
    """What a sample needs of its chat format. It knows the request's prompt, tools and settings."""

    @property
    def is_chat(self) -> bool:
        """Whether the request had messages or tools."""

    @property
    def verdicts(self) -> Sequence[Verdict]:
        """On the grammar of its calls."""

    def stream(self, index: int) -> MessageStream:
        """For sample `index` of the request."""

    @property
    def options(self) -> dict[str, Any]:
        """As plain data, the fields that came from the request and are not in its settings."""

    def validates(self, message: Message) -> bool:
        """Whether the calls fit the parts of their schemas that the grammar leaves out."""
