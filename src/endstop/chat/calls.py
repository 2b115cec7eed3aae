"""Reads the text of one whole tool call, in its family's format."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from endstop.chat.argument_types import read_json, typed
from endstop.chat.family import SLOT, CallFormat
from endstop.chat.marked_text import MARK, unmarked
from endstop.contract.message import CallStatus

Parameters = Mapping[str, Any]  # each tool's JSON schema, by its name

_WORD = rf"[^\s<>{{}}\[\]\"`{MARK}]*+"
_SLOTS = {"name": _WORD, "id": _WORD, "key": r"[^\n<>]{0,256}?", "arguments": ".*", "value": ""}
RECIPIENT = re.compile(rf"to=(?:functions\.)?({_WORD})")  # in a message's header
_BARE_NAME = re.compile(r"(?<=[{,])\s*+([^{}\[\],:]++)(?=:)")


class Call(NamedTuple):
    """A call that is well formed. Its id is there only if the model wrote one."""

    name: str
    arguments: dict[str, Any]
    id: str | None = None


class CallError(Exception):
    """An attempt at a call has failed."""

    def __init__(self, status: CallStatus, name: str | None = None) -> None:
        self.status, self.name = status, name


class CallReader:
    """`mark` gives a marker as it stands in the text to be read."""

    def __init__(self, calls: CallFormat, mark: Callable[[str], str]) -> None:
        self._calls, self._mark = calls, mark
        self._bodies = [re.compile(self._pattern(body.strip()), re.S) for body in calls.bodies]
        pairs = {False: calls.pair, True: calls.string_pair}  # by whether the value is a string
        self._heads = {
            is_string: re.compile(rf"\s*+{self._pattern(pair.partition('$value')[0].strip())}")
            for is_string, pair in pairs.items()
            if pair
        }
        before, _, after = calls.pair.partition("$value")
        self._value_layout = before[len(before.rstrip()) :], after[: -len(after.lstrip()) or None]
        next_pair = self._pattern(calls.pair.partition("$key")[0])
        # A closer that no other pair follows is part of the value.
        self._value_end = re.compile(rf"{self._pattern(after.strip())}(?=\s*+(?:{next_pair}|\Z))")

    def read(self, body: str, tools: Parameters) -> list[Call]:
        """The text between the opener and the closer. Only a JSON list has several calls."""
        calls = self._calls
        if calls.response_template:
            return _by_transformers(calls, unmarked(body), tools)
        if calls.is_json:
            found = _json(body)
            listed = found if calls.in_list and isinstance(found, list) and found else [found]
            return list(map(_from_object, listed))
        if calls.header_end:
            header, _, arguments = body.partition(self._mark(calls.header_end))
            recipient = RECIPIENT.search(header)
            slots = {"name": recipient[1] if recipient else "", "arguments": arguments}
        elif match := next(filter(None, (b.fullmatch(body.strip()) for b in self._bodies)), None):
            slots = match.groupdict()
        else:
            raise CallError("malformed_structure")
        if not (name := slots["name"]):
            raise CallError("missing_name")
        try:
            arguments = self._arguments(slots["arguments"].strip(), tools.get(name))
        except CallError as error:
            raise CallError(error.status, name) from None
        return [Call(name, arguments, slots.get("id"))]

    def _arguments(self, text: str, parameters: Any) -> Any:
        if self._calls.pair:
            return self._pairs(text, parameters)
        if self._calls.quote:
            text = _quotes_as_json(text, self._mark(self._calls.quote))
        return _object(_json(text))

    def _pairs(self, text: str, parameters: Any) -> dict[str, Any]:
        parameters = None if self._calls.string_pair else parameters  # the model says the types
        arguments, place = {}, 0
        while place < len(text):
            heads = ((kind, head.match(text, place)) for kind, head in self._heads.items())
            is_string, head = next((each for each in heads if each[1]), (False, None))
            if not (head and (end := self._value_end.search(text, head.end()))):
                raise CallError("malformed_structure")
            before, after = self._value_layout
            key, place = unmarked(head["key"]).strip(), end.end()
            value = (
                unmarked(text[head.end() : end.start()]).removeprefix(before).removesuffix(after)
            )
            arguments[key] = value if is_string else typed(value, key, parameters)
        return arguments

    def _pattern(self, form: str) -> str:
        # The arguments take in the layout around them, so that no pattern backtracks over it.
        pieces = SLOT.split(re.sub(r"\s*\$arguments\s*", "$arguments", form))
        return "".join(
            f"(?P<{piece}>{_SLOTS[piece]})"
            if number % 2
            else r"\s*+".join(re.escape(self._mark(word)) for word in re.split(r"\s+", piece))
            for number, piece in enumerate(pieces)
        )


def _json(text: str) -> Any:
    try:
        return read_json(unmarked(text))
    except ValueError:
        raise CallError("invalid_json") from None


def _object(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise CallError("malformed_structure")
    return arguments


def _from_object(call: Any) -> Call:
    name = _object(call).get("name")
    if not (name and isinstance(name, str)):
        raise CallError("missing_name")
    arguments = call.get("arguments", call.get("parameters"))
    try:
        if isinstance(arguments, str):  # some models write it as OpenAI's API does
            arguments = _json(arguments or "{}")
        given_id = call["id"] if isinstance(call.get("id"), str) else None
        return Call(name, _object({} if arguments is None else arguments), given_id)
    except CallError as error:
        raise CallError(error.status, name) from None


def _quotes_as_json(text: str, quote: str) -> str:
    def quoted(name: re.Match[str]) -> str:
        return name[1] if name[1].startswith('"') else json.dumps(name[1].strip())

    def between_strings(piece: str) -> str:
        return re.sub(r"(?<=[:,\[])\s*+None\b(?!\")", "null", _BARE_NAME.sub(quoted, piece))

    pieces = enumerate(text.split(quote))
    return "".join(json.dumps(unmarked(p)) if n % 2 else between_strings(p) for n, p in pieces)


def _by_transformers(calls: CallFormat, body: str, tools: Parameters) -> list[Call]:
    from transformers.utils.chat_parsing import parse_response

    listed = [{"name": name, "parameters": schema} for name, schema in tools.items()]
    try:
        raw = calls.opener + body + calls.closer
        found = parse_response(raw, calls.response_template, prefix="", tools=listed)["tool_calls"]
        found = found if isinstance(found, list) else [found]
        return [_from_object(each.get("function", each)) for each in found]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise CallError("malformed_structure") from None
