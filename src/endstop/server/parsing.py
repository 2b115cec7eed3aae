"""Splits a chat's text into reasoning, content and tool calls, however it arrives.

transformers' response parsing needs a template that few checkpoints ship, and its state cannot be
handed to a client between chunks.
"""

import json
from typing import Literal, NamedTuple

from pydantic import BaseModel

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_PIECE_LENGTH = 1 << 16  # each tag copies the text that is pending, so a long one goes in pieces


class Parsed(NamedTuple):
    """What one piece of text adds to a chat message."""

    reasoning: list[str]
    content: list[str]
    calls: list[tuple[str, str]]  # name, and arguments as JSON


class Parser(BaseModel):
    """Whitespace next to a tag is layout and is dropped. No other text is."""

    reasoning: bool
    tools: bool
    most_calls: int | None = None
    mode: Literal["start", "reasoning", "content", "call", "bare call"] = "start"
    pending: str = ""
    after_tag: bool = False
    calls: int = 0

    def feed(self, text: str, is_last: bool) -> Parsed:
        parsed = Parsed([], [], [])
        if self.mode == "content" and not (self.tools or self.after_tag):
            parsed.content.append(text)
            return parsed
        for start in range(0, len(text) or 1, _PIECE_LENGTH):
            end = start + _PIECE_LENGTH
            self.pending += text[start:end]
            while self._advance(parsed, is_last and end >= len(text)):
                pass
        return parsed

    def _advance(self, parsed: Parsed, is_last: bool) -> bool:
        """Take what can be decided in this mode. Returns whether the mode changed."""
        if self.mode == "start":
            opening = self.pending.lstrip()
            if self.reasoning and opening.startswith(THINK):
                self.mode, self.pending, self.after_tag = "reasoning", opening[len(THINK) :], True
            elif is_last or not (self.reasoning and THINK.startswith(opening)):
                self.mode = "content"
            return self.mode != "start"
        if self.mode in ("call", "bare call"):
            return self._advance_call(parsed, is_last)

        if self.after_tag:
            self.pending = self.pending.lstrip()
            self.after_tag = not self.pending
        takes_calls = self.tools and self.calls != self.most_calls
        tag = END_THINK if self.mode == "reasoning" else CALL if takes_calls else None
        output = parsed.reasoning if self.mode == "reasoning" else parsed.content
        if tag and tag in self.pending:
            before, _, rest = self.pending.partition(tag)
            output.append(before.rstrip())
            if tag == CALL:  # kept whole, in case it turns out to be no call
                self.mode, self.pending = "call", self.pending[len(before.rstrip()) :]
            else:
                self.mode, self.pending, self.after_tag = "content", rest, True
            return True
        decided = len(self.pending) if is_last or not tag else _decided_length(self.pending, tag)
        output.append(self.pending[:decided])
        self.pending = self.pending[decided:]
        return False

    def _advance_call(self, parsed: Parsed, is_last: bool) -> bool:
        text = self.pending
        body = text if self.mode == "bare call" else text.partition(CALL)[2]
        end = _closing_tag(body) if self.mode == "call" else -1
        if end < 0 and not is_last:
            return False
        self.mode, self.pending = "content", body[end + len(END_CALL) :] if end >= 0 else ""
        if call := _as_call(body[:end] if end >= 0 else body):
            parsed.calls.append(call)
            self.calls, self.after_tag = self.calls + 1, True
        else:
            parsed.content.append(text[: len(text) - len(self.pending)])
        return True


def _decided_length(text: str, tag: str) -> int:
    """All but a tail of whitespace and the tag's beginning."""
    start = text.rfind("<", max(0, len(text) - len(tag)))
    return len((text[:start] if start >= 0 and tag.startswith(text[start:]) else text).rstrip())


def _closing_tag(body: str) -> int:
    """The first that is not inside a JSON string."""
    start = quotes = 0
    while (end := body.find(END_CALL, start)) >= 0:
        quotes += body[start:end].replace("\\\\", "").replace('\\"', "").count('"')
        if quotes % 2 == 0:
            break
        start = end + len(END_CALL)
    return end


def _as_call(text: str) -> tuple[str, str] | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call["name"], arguments
