"""What a chat says, as keys that stay the same however a client spells it.

A message's key covers all that comes before it too. Keys leave out reasoning, since clients drop
it; it is compared apart, wherever it was sent.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from endstop.chat.format import ChatFormat
from endstop.chat.messages import Neutral, neutral_messages
from endstop.chat.template import Chat
from endstop.chat.tools import Tool, function_of
from endstop.contract.message import Message

NO_THOUGHT = 0
_NO_PARAMETERS = {"type": "object", "properties": {}}


class History:
    """A request's messages. `splits_reasoning` says whether replies give theirs apart."""

    def __init__(self, chat_format: ChatFormat, chat: Chat, splits_reasoning: bool) -> None:
        self._source, self._splits_reasoning = chat_format.source, splits_reasoning
        form, self.messages = chat_format.family.reasoning, chat.messages
        # Clients write <think> for any family, some with attributes.
        self._opener = re.compile(rf"\s*(?:<think(?: [^>]*)?>|{re.escape(form.opener.strip())})")
        self._closer = re.compile(f"</think>|{re.escape(form.closer)}")
        self.is_prefilled = bool((chat.arguments or {}).get("continue_final_message"))

        # Entry i is the key of the first i messages.
        self.keys = [_key(b"", [self._source, chat.escapes, [*map(_tool, chat.tools)]])]
        self.turns: list[int] = []  # where the assistant's messages are
        self.thoughts: list[int] = []  # a hash of each one's reasoning
        call_places: dict[str, int] = {}
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant":
                meaning, thought = self._said(message)
                self.turns.append(number)
                self.thoughts.append(thought)
                call_places = {each: place for place, each in enumerate(call_ids(message))}
            elif message["role"] == "tool":  # clients change ids, and only some dialects have names
                answered = call_places.get(str(message.get("tool_call_id")))
                meaning = ["tool", answered, message["content"]]
            else:
                meaning = self._told(message)
            self.keys.append(_key(self.keys[-1], meaning))

    def with_reply(self, reply: Message) -> tuple[bytes, int]:
        """The key that this reply will have when it comes back, and its thought."""
        before, last = self.keys[-1], self.messages[-1]
        if self.is_prefilled and last["role"] == "assistant":  # they come back as one message
            reasoning = last.get("reasoning_content", "") + reply.reasoning
            content, before = last["content"] + reply.content, self.keys[-2]
            reply = Message(reasoning=reasoning, content=content, attempts=reply.attempts)
        meaning, thought = self._said(neutral_messages([reply])[0])
        return _key(before, meaning), thought

    def _said(self, message: Neutral) -> tuple[Any, int]:
        reasoning, content = message.get("reasoning_content", "").strip(), message["content"]
        opener, closer = self._opener.match(content), self._closer.search(content)
        if closer and (opener or not self._splits_reasoning):
            inline = content[opener.end() if opener else 0 : closer.start()].strip()
            reasoning += inline if inline != reasoning else ""
            content = content[closer.end() :]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [[each["name"], _plain_numbers(each["arguments"])] for each in functions]
        thought = int.from_bytes(_key(b"", reasoning)[:4], signed=True) | 1
        return ["assistant", content.strip(), calls], thought if reasoning else NO_THOUGHT

    def _told(self, message: Neutral) -> Any:
        """With any other key that the template may read."""
        role = "system" if message["role"] == "developer" else message["role"]
        read = {k: v for k, v in message.items() if k not in ("role", "type") and k in self._source}
        return [role, message["content"], read]


def call_ids(message: Neutral) -> list[str]:
    return [str(call["id"]) for call in message.get("tool_calls", ())]


def contradicts(sent: Sequence[int], recorded: Sequence[int]) -> bool:
    """Whether the thoughts that were sent rule a turn out. Its own is the last one recorded."""
    *earlier, (own, its) = zip(sent, recorded, strict=False)
    differs = any(a != b and NO_THOUGHT not in (a, b) for a, b in earlier)
    return differs or own not in (NO_THOUGHT, its)


def adds_to(sent: Sequence[int], recorded: Sequence[int]) -> bool:
    """Whether a message now has reasoning that it lacked in the turn's prompt."""
    return any(a != b == NO_THOUGHT for a, b in zip(sent, recorded, strict=False))


def _tool(tool: Tool) -> Any:
    function = function_of(tool)
    told = {k: v for k, v in function.items() if v and k not in ("type", "strict")}
    return _plain_numbers({"parameters": _NO_PARAMETERS} | told)


def _plain_numbers(value: Any) -> Any:
    """JavaScript writes 1.0 as 1."""
    if isinstance(value, dict):
        return {str(key): _plain_numbers(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_plain_numbers, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _key(before: bytes, meaning: Any) -> bytes:
    text = json.dumps(meaning, sort_keys=True, default=str)
    return hashlib.blake2b(before + text.encode(), digest_size=16).digest()
