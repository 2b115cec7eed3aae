"""What a chat template can read, found by trying it. So fine-tunes need no table."""

import json
from collections.abc import Callable
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from endstop.chat.messages import REASONING_KEYS, Neutral

Apply = Callable[[list[Neutral], list[Any]], str]  # from messages and tools

TRIAL_WORD, _OTHER = "endstopfirst", "endstopsecond"
_USER = {"role": "user", "content": "Hi"}
_REPLY = {"role": "assistant", "content": "Hello"}
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
        },
    },
}


class CallShape(NamedTuple):
    """The form in which a template reads an assistant's calls."""

    text_arguments: bool = False
    short_ids: bool = False  # of nine letters and digits
    null_content: bool = False


class Traits:
    """Each is tried once, and only when a chat depends on it."""

    def __init__(self, apply: Apply) -> None:
        self._apply = apply

    @cached_property
    def prompt(self) -> str | None:
        """That of the trials' first turn."""
        return self._try([_USER])

    @cached_property
    def turn_opener(self) -> str:
        """What follows a user's last words."""
        return (self._try([_USER | {"content": TRIAL_WORD}]) or "").rpartition(TRIAL_WORD)[2]

    @cached_property
    def shows_users(self) -> bool:
        """It does not if it is no template at all, such as the path of one."""
        return self.wants_parts or self._shows([_USER | {"content": TRIAL_WORD}], TRIAL_WORD)

    @cached_property
    def hides_definitions(self) -> bool:
        """Whether it shows a tool's parameters, but not what their `$ref`s point to."""
        inner = {"type": "object", "properties": {_OTHER: {"type": "string"}}}
        properties = {TRIAL_WORD: {"$ref": "#/$defs/Inner"}}
        parameters = {"type": "object", "properties": properties, "$defs": {"Inner": inner}}
        function = {"name": "look_up", "description": "Looks.", "parameters": parameters}
        text = self._try([_USER], [{"type": "function", "function": function}]) or ""
        return TRIAL_WORD in text and _OTHER not in text

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content has to be a list of typed parts."""
        parts = [{"type": "text", "text": TRIAL_WORD}]
        as_text, as_parts = (self._try([_USER | {"content": each}]) for each in (TRIAL_WORD, parts))
        return TRIAL_WORD not in (as_text or "") and TRIAL_WORD in (as_parts or "")

    @cached_property
    def call_shape(self) -> CallShape:
        """The first in which the arguments show, or else the first that is not refused."""
        shapes = [CallShape(*flags) for flags in product((False, True), repeat=3)]
        texts = {shape: self._try(self._calls(shape, TRIAL_WORD)) for shape in shapes}
        # A template that prints an object, where it expects JSON text, gives Python's repr.
        showing = (
            s for s, t in texts.items() if t and TRIAL_WORD in t and f"'{TRIAL_WORD}'}}" not in t
        )
        return next(showing, next((s for s, text in texts.items() if text), CallShape()))

    @cached_property
    def with_a_call(self) -> str | None:
        """A chat with one call, if the template shows calls."""
        text = self._try(self._calls(self.call_shape, TRIAL_WORD))
        return text if text and TRIAL_WORD in text else None

    @property
    def shows_call_ids(self) -> bool:
        """Both in a call and in its result, so that a model can pair them."""
        return (self.with_a_call or "").count("call00000") > 1

    @cached_property
    def takes_text_arguments(self) -> bool:
        as_text = self._calls(self.call_shape._replace(text_arguments=True), TRIAL_WORD)
        return (
            self._shows(as_text, TRIAL_WORD) if self.with_a_call else self._try(as_text) is not None
        )

    @cached_property
    def takes_one_call(self) -> bool:
        both = self._calls(self.call_shape, TRIAL_WORD, _OTHER)
        return bool(self.with_a_call) and not self._shows(both, _OTHER)

    @cached_property
    def takes_content_beside_reasoning(self) -> bool:
        """In a message with calls."""
        messages = self._calls(self.call_shape, TRIAL_WORD)
        messages[1] |= {"content": "Hello"} | dict.fromkeys(REASONING_KEYS, "Hm")
        return not self.with_a_call or self._try(messages) is not None

    @cached_property
    def takes_results_without_calls(self) -> bool:
        result = {"role": "tool", "content": TRIAL_WORD, "tool_call_id": "call00000"}
        return not self.with_a_call or self._shows([_USER, _REPLY, result], TRIAL_WORD)

    @cached_property
    def takes_developer(self) -> bool:
        return self._shows([{"role": "developer", "content": TRIAL_WORD}, _USER], TRIAL_WORD)

    @cached_property
    def takes_two_systems(self) -> bool:
        systems = [{"role": "system", "content": each} for each in (TRIAL_WORD, _OTHER)]
        return self._shows([*systems, _USER], TRIAL_WORD, _OTHER)

    @cached_property
    def takes_later_system(self) -> bool:
        first, later = ({"role": "system", "content": each} for each in (TRIAL_WORD, _OTHER))
        return self._shows([first, _USER, _REPLY, later, _USER], TRIAL_WORD, _OTHER)

    @cached_property
    def takes_empty_reply(self) -> bool:
        return self._try([_USER, _REPLY | {"content": ""}, _USER]) is not None

    @cached_property
    def needs_descriptions(self) -> bool:
        bare = {"type": "function", "function": {"name": "look_up"}}
        return self._try([_USER], [bare]) is None

    def _calls(self, shape: CallShape, *words: str) -> list[Neutral]:
        calls, results = [], []
        for number, word in enumerate(words):
            call_id = f"call0000{number}" + ("" if shape.short_ids else "_of_another_length")
            arguments: Any = json.dumps({"word": word}) if shape.text_arguments else {"word": word}
            function = {"name": "look_up", "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": "Found"})
        content = None if shape.null_content else ""
        return [_USER, {"role": "assistant", "content": content, "tool_calls": calls}, *results]

    def _shows(self, messages: list[Neutral], *words: str) -> bool:
        text = self._try(messages) or ""
        return all(word in text for word in words)

    def _try(self, messages: list[Any], tools: list[Any] | None = None) -> str | None:
        try:
            return self._apply(messages, tools or [TRIAL_TOOL])
        except Exception:  # a template can raise anything
            return None
