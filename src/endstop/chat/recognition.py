"""Finds a checkpoint's family: as the user says, by its `response_template`, or by its template."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import TypeAdapter, ValidationError

from endstop.chat.families import BY_NAME, FAMILIES, UNKNOWN
from endstop.chat.family import SLOT, CallFormat, Family
from endstop.chat.messages import REASONING_KEYS
from endstop.chat.parser import parse_text
from endstop.chat.traits import TRIAL_WORD, Traits
from endstop.contract.errors import SettingError
from endstop.contract.names import quote, unknown_name
from endstop.contract.reasoning import ReasoningFormat

FamilyLike = str | Family | Mapping[str, Any]

# In a regular expression: a class, a group's start, an escaped letter, a count, or an operator.
_NOT_LITERAL = r"\[(?:\\.|[^\]\\])*\]|\(\?(?:P<\w+>|<?[=!]|:)|\\\w|\{[\d,]+\}|[()|*+?^$.]"
_PIECES = re.compile(rf"\\(\W)|({_NOT_LITERAL})|(.)", re.S)
_SHORTEST_MARKER = 3


def given_family(given: FamilyLike) -> Family:
    """From a family's name, its fields, or a response template. A mapping may be JSON text."""
    if isinstance(given, Family):
        return given
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        known = BY_NAME | {UNKNOWN.name: UNKNOWN}
        by_letters = {re.sub(r"[\s_-]", "", name): family for name, family in known.items()}
        if family := by_letters.get(re.sub(r"[\s_-]", "", given.lower())):
            return family
        own = "A family of your own is a dict or JSON; on the command line, also @FILE."
        raise SettingError(f"{unknown_name('chat_format', given, known)} {own}")
    try:
        fields = json.loads(given) if isinstance(given, str) else given
        if isinstance(fields, Mapping) and "fields" in fields:
            if family := _of_response_template(dict(fields), None):
                return family
            raise ValueError("its tool_calls need an opener and a closer that are fixed text")
        return TypeAdapter(Family).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ").removesuffix(".")
        problem = problem.replace("a valid tuple", "a list")
        place = ".".join(map(str, first["loc"])) or quote(given)
        raise SettingError(f"chat_format is not a family: {place}: {problem}.") from None
    except (ValueError, RecursionError) as error:
        raise SettingError(f"Cannot read chat_format {quote(given)}: {error}.") from None


def find_family(source: str, traits: Traits, response_template: Any) -> Family:
    """`source` is the chat template's text."""
    with_signs = (each for each in FAMILIES if all(sign in source for sign in each.signs))
    family = next((each for each in with_signs if _reads_its_calls(each, traits)), None)
    if isinstance(response_template, Mapping):
        try:
            return _of_response_template(dict(response_template), family) or family or UNKNOWN
        except ValueError:  # such as one for a later transformers
            pass
    return family or UNKNOWN


def _reads_its_calls(family: Family, traits: Traits) -> bool:
    """A fine-tune may keep a family's markers and write its calls in another way."""
    if not (text := traits.with_a_call):
        return True
    pairs = zip(text, traits.prompt or "", strict=False)
    start = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))  # of the assistant's turn
    if family.calls.opener:
        start = text.rfind(family.calls.opener, 0, text.index(TRIAL_WORD))
    message = parse_text(family, text[max(0, start) :], None)
    return [call.arguments for call in message.tool_calls] == [{"word": TRIAL_WORD}]


def _of_response_template(template: dict[str, Any], likeliest: Family | None) -> Family | None:
    """A known family that it agrees with, or else one that is made from its markers."""
    try:
        from transformers.utils.chat_parsing.response_templates import load_response_template
    except ImportError:
        raise ValueError("a response template needs a later transformers") from None
    load_response_template(template)
    fields = template["fields"]
    family = likeliest or UNKNOWN
    if "tool_calls" in fields:
        opener, closer = _markers(fields["tool_calls"])
        candidates = [*filter(None, [likeliest]), *FAMILIES]
        if opener and closer:
            own = replace(UNKNOWN.calls, opener=opener, closer=closer)
            candidates.append(Family(name="response_template", calls=own))
        agreeing = next((each for each in candidates if _agrees(each, template)), None)
        if not (agreeing or (opener and closer)):
            return None
        calls = CallFormat(
            opener=opener or "{", bodies=(), closer=closer, response_template=template
        )
        family = agreeing or Family(name="response_template", calls=calls)
    opener, closer = _markers(next(filter(None, map(fields.get, REASONING_KEYS)), {}))
    if opener and closer not in ("", opener, family.reasoning.closer):
        return replace(family, reasoning=ReasoningFormat(opener, closer))
    return family


def _agrees(family: Family, template: dict[str, Any]) -> bool:
    from transformers.utils.chat_parsing import parse_response

    calls, arguments = family.calls, '{"word": "x"}'
    if calls.pair:
        arguments = (calls.string_pair or calls.pair).replace("$key", "word").replace("$value", "x")
    elif calls.quote:
        arguments = f"{{word:{calls.quote}x{calls.quote}}}"
    slots = {"name": "look_up", "id": "call00000", "arguments": arguments}
    body = SLOT.sub(lambda slot: slots[slot[1]], calls.bodies[0])
    call = calls.opener + (f"[{body}]" if calls.in_list else body) + calls.closer
    for turn_closer in ("", *family.signs):
        try:
            found = parse_response(call + turn_closer, template, prefix="")["tool_calls"][0]
            function = found.get("function", found)
            if (function["name"], function["arguments"]) == ("look_up", {"word": "x"}):
                return True
        except (ValueError, LookupError, TypeError, AttributeError):
            continue
    return False


def _markers(field: Mapping[str, Any]) -> tuple[str, str]:
    """The first fixed text of what opens a field, and the last of what closes it."""

    def literals(side: str) -> list[str]:
        if given := field.get(side):
            return [given if isinstance(given, str) else given[0]]
        pieces = _PIECES.findall(field.get(f"{side}_pattern", ""))
        runs = "".join(sign or plain or "\0" for sign, _, plain in pieces).split("\0")
        return [run for run in runs if len(run.strip()) >= _SHORTEST_MARKER] or [""]

    return literals("open")[0].strip(), literals("close")[-1].strip()
