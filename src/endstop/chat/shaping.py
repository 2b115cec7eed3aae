"""Neutral messages, reshaped into the form that one template reads."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from endstop.chat import notices
from endstop.chat.messages import AS_SENT, REASONING_KEYS, Neutral, results_after, with_arguments
from endstop.chat.tools import Tool, function_of
from endstop.chat.traits import Traits
from endstop.contract.names import near_miss, quote

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHORT_ID = re.compile("[0-9A-Za-z]{9}")


class Shaper:
    """`keeps_developer` says whether that role goes to the template as it is."""

    def __init__(self, traits: Traits, keeps_developer: bool) -> None:
        self._traits, self._keeps_developer = traits, keeps_developer

    def tools(self, tools: list[Tool]) -> list[Tool]:
        if (
            all("description" in function_of(t) for t in tools)
            or not self._traits.needs_descriptions
        ):
            return tools
        return [t | {"function": {"description": ""} | function_of(t)} for t in tools]

    def messages(self, messages: Sequence[Neutral], blank: str, new_from: int) -> list[Neutral]:
        """`blank` stands for empty content. Only the messages from `new_from` on give warnings."""
        shaped = list(self._one_call_each(list(self._roles(messages, new_from))))
        return [self._fields(message, blank) for message in shaped]

    def _roles(self, messages: Sequence[Neutral], new_from: int) -> Iterator[Neutral]:
        traits = self._traits
        instructions = ("system", "developer")
        start = next(
            (i for i, m in enumerate(messages) if m["role"] not in instructions), len(messages)
        )
        leading = [self._as_system(message) for message in messages[:start]]
        if start > 1 and not traits.takes_two_systems:
            leading = [leading[0] | {"content": "\n\n".join(m["content"] for m in leading)}]
        yield from leading
        follows_calls, call_ids = False, set[str]()
        for number, message in enumerate(messages[start:], start):
            role, warning = message["role"], None
            if role in instructions and traits.takes_later_system:
                message = self._as_system(message)
            elif role in instructions:
                warning = "a system message after the first turn"
            elif role == "tool" and not (follows_calls or traits.takes_results_without_calls):
                warning = "a tool's result that follows no call"
            elif role == "tool" and follows_calls:
                if str(message.get("tool_call_id")) not in call_ids:  # as for a failed attempt
                    message = {"name": "unknown"} | message
            elif role not in ROLES and number >= new_from and (meant := near_miss(role, ROLES)):
                notices.warn(
                    f"The role {quote(role)} goes to the template as it is. Did you mean {meant!r}?"
                )
            if warning and number >= new_from:
                notices.warn(
                    f"This chat template has no place for {warning}. It is sent as a user's."
                )
            if "tool_calls" in message:
                call_ids = {str(call["id"]) for call in message["tool_calls"]}
            follows_calls = "tool_calls" in message or (follows_calls and role == "tool")
            yield message | {"role": "user"} if warning else message

    def _as_system(self, message: Neutral) -> Neutral:
        is_kept = message["role"] == "system" or (
            self._keeps_developer and self._traits.takes_developer
        )
        return message if is_kept else message | {"role": "system"}

    def _one_call_each(self, messages: list[Neutral]) -> Iterator[Neutral]:
        """Where a message can hold one call, each call becomes a turn, followed by its result."""
        number = 0
        while number < len(messages):
            message, calls = messages[number], messages[number].get("tool_calls", ())
            if len(calls) > 1 and self._traits.takes_one_call:
                results, by_id = results_after(messages, number), dict[str, list[Neutral]]()
                for result in results:
                    by_id.setdefault(str(result.get("tool_call_id")), []).append(result)
                for call in calls:
                    yield message | {"tool_calls": [call]}
                    yield from by_id.pop(str(call["id"]), ())
                    message = {"role": message["role"], "content": ""}
                yield from (result for unmatched in by_id.values() for result in unmatched)
                number += len(results)
            else:
                yield message
            number += 1

    def _fields(self, message: Neutral, blank: str) -> Neutral:
        traits, shaped = self._traits, dict(message)
        content, reasoning = shaped["content"], shaped.get("reasoning_content")
        if calls := shaped.get("tool_calls"):
            shaped["tool_calls"] = list(map(self._call, calls))
            if content and reasoning and not traits.takes_content_beside_reasoning:
                content, reasoning = "", f"{reasoning}\n{content}"
            content = None if traits.call_shape.null_content else content
        elif shaped["role"] == "assistant" and not (
            content or reasoning or traits.takes_empty_reply
        ):
            content = blank
        if "tool_call_id" in shaped:
            shaped["tool_call_id"] = self._id(shaped["tool_call_id"])
        if reasoning:
            shaped |= dict.fromkeys(REASONING_KEYS, reasoning)
        is_parts = content is not None and traits.wants_parts
        return shaped | {"content": [{"type": "text", "text": content}] if is_parts else content}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if self._traits.call_shape.text_arguments and not isinstance(arguments, str):
            arguments = call.get(AS_SENT) or json.dumps(arguments, ensure_ascii=False, default=str)
        elif isinstance(arguments, str) and not self._traits.takes_text_arguments:
            arguments = {"arguments": arguments}  # it is not JSON, and the template needs an object
        return with_arguments(call, arguments) | {"id": self._id(call["id"])}

    def _id(self, call_id: Any) -> Any:
        if not self._traits.call_shape.short_ids or _SHORT_ID.fullmatch(str(call_id)):
            return call_id
        return hashlib.blake2b(ascii(call_id).encode()).hexdigest()[:9]
