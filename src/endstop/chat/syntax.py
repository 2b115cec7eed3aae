"""`Syntax`: for each of the parser's modes, the markers that it watches for."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from endstop.chat.calls import CallReader
from endstop.chat.family import Family
from endstop.chat.marked_text import marked
from endstop.contract.markers import any_of

Mode = Literal[
    "start",  # where the reasoning may open
    "reasoning",
    "call in reasoning",  # it is a call only if the reasoning never closes
    "boundary",  # where a call with no opener, or a message's header, may begin
    "header",
    "content",
    "call",
    "string",  # inside a call
]
# How a call with no opener begins. Other JSON is content.
BARE_CALL = r'^\s*\{\s*"(name|type|parameters|arguments)"'
_JSON_ESCAPES = ("\\\\", '\\"')
_TAG = re.compile(r"<[^<>]+>")


class Watch:
    """Finds the next of some markers, and the tail of a text that may be the start of one."""

    def __init__(self, markers: Iterable[str]) -> None:
        markers = set(filter(None, markers))
        self.pattern = any_of(markers)
        self._beginnings = {each[:count] for each in markers for count in range(1, len(each))}
        self._first = {each[0] for each in self._beginnings}
        self._longest = max(map(len, self._beginnings), default=0)

    def undecided_from(self, text: str, start: int) -> int:
        for place in range(max(start, len(text) - self._longest), len(text)):
            if text[place] in self._first and text[place:] in self._beginnings:
                return place
        return len(text)


class Syntax:
    """A family's markers as they stand in marked text. Those of `by_id` came as their tokens."""

    def __init__(self, family: Family, by_id: frozenset[str]) -> None:
        def mark(text: str) -> str:
            return marked(text, by_id)

        calls, reasoning = family.calls, family.reasoning
        self.family, self.by_id, self.reader = family, by_id, CallReader(calls, mark)
        self.reasoning_opener, self.reasoning_closer = (
            mark(reasoning.opener),
            mark(reasoning.closer),
        )
        self.opener, self.closer = mark(calls.opener), mark(calls.closer)
        self.section_opener, self.section_closer = map(mark, calls.section)
        self.string_opener, self.string_closer = map(mark, calls.string_ends)
        self.brackets = "" if calls.closer else "[]" if calls.in_list else "{}"
        self.header_end = mark(calls.header_end)
        self.message_end = self.reasoning_closer if calls.header_end else ""

        openers = (self.opener, self.section_opener) if calls.opener else ()
        at_boundary: list[str] = []
        if calls.header_end:
            tags = {tag for text in family.texts for tag in _TAG.findall(text)}
            at_boundary = ["to=", *map(mark, tags - {calls.header_end, reasoning.closer})]
        bare = ["{", self.section_opener, calls.separator] if calls.is_bare else []
        in_call = [self.closer, self.string_opener, *self.brackets, self.message_end]
        in_call += [] if calls.in_list else [self.opener]
        common: dict[Mode, Iterable[str]] = {
            "start": [] if calls.header_end else [self.reasoning_opener],
            "reasoning": [self.reasoning_closer],
            "call in reasoning": [self.reasoning_closer],
            "boundary": at_boundary,
            "header": [self.header_end],
            "content": [self.message_end],
            "call": in_call,
            "string": [self.string_closer, *(_JSON_ESCAPES if self.string_closer == '"' else ())],
        }
        with_calls: dict[Mode, Iterable[str]] = {
            "reasoning": [self.reasoning_closer, *(openers if family.call_ends_reasoning else ())],
            "boundary": [*at_boundary, *bare],
            "content": [self.message_end, *openers, self.section_closer],
        }
        # By whether calls are read, and then by mode.
        self.watches = [
            {mode: Watch(markers) for mode, markers in modes.items()}
            for modes in (common, common | with_calls)
        ]


syntax_of = lru_cache(maxsize=64)(Syntax)
