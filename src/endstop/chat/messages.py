"""Messages as clients send them, brought into one neutral form.

There, `content` is text, reasoning is under `reasoning_content`, and a call has an id and parsed
arguments. What is empty or null is left out. Keys that Endstop does not know go on as they are.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from endstop.chat.argument_types import read_json
from endstop.chat.nested import check_depth, with_strings
from endstop.contract.errors import PromptError
from endstop.contract.message import Message
from endstop.contract.names import quote

Neutral = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
AS_SENT = "arguments_as_sent"  # in a call whose arguments came as JSON text
RECORDED_IDS = ("prompt_token_ids", "generation_token_ids")
_NOT_FOR_TEMPLATES = {*REASONING_KEYS, *RECORDED_IDS, "generation_log_probs", "refusal"}
_TEXT_KEYS = ("text", "refusal", "thinking")  # where the kinds of content part keep their text


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """Endstop's own `Message`, and the objects of OpenAI's SDK, stand for their dicts."""
    if isinstance(value, Message):
        return value.to_dict()
    if not isinstance(value, Mapping) and hasattr(value, "model_dump"):
        value = value.model_dump()
    return value if isinstance(value, Mapping) else None


def neutral_messages(messages: Sequence[Any]) -> list[Neutral]:
    neutral = [_neutral(number, message) for number, message in enumerate(messages)]
    for number, message in enumerate(neutral):
        if "tool_calls" in message:
            _match_ids(number, message["tool_calls"], results_after(neutral, number))
    return neutral


def results_after(messages: Sequence[Neutral], number: int) -> Sequence[Neutral]:
    """The tool messages that directly follow this one."""
    end = number + 1
    while end < len(messages) and messages[end]["role"] == "tool":
        end += 1
    return messages[number + 1 : end]


def with_arguments(call: Neutral, arguments: Any) -> Neutral:
    rest = {key: value for key, value in call.items() if key != AS_SENT}
    return rest | {"function": call["function"] | {"arguments": arguments}}


def _neutral(number: int, given: Any) -> Neutral:
    message = as_mapping(given)
    if message is None or not isinstance(message.get("role"), str):
        raise PromptError(f"Message {number} needs a 'role' and a 'content': {quote(given)}.")
    check_depth(message, f"Message {number}")
    if "content" not in message and message["role"] != "assistant":
        raise PromptError(f"Message {number} has no 'content': {quote(given)}.")
    neutral = {k: v for k, v in message.items() if v is not None and k not in _NOT_FOR_TEMPLATES}
    content, thoughts = _texts(number, message["role"], message.get("content"))
    refusal = message.get("refusal")
    neutral["content"] = "\n".join(
        [*content, refusal] if refusal and type(refusal) is str else content
    )
    reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
    if not isinstance(reasoning, str):
        raise PromptError(f"Message {number} has reasoning that is not text: {quote(reasoning)}.")
    if reasoning := "\n".join(filter(None, [reasoning, *thoughts])):
        neutral["reasoning_content"] = reasoning
    calls = neutral.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise PromptError(f"Message {number} has tool_calls that are not a list: {quote(calls)}.")
    calls = [*calls, neutral.pop("function_call", None)]  # OpenAI's older spelling
    if calls := [_call(number, call) for call in calls if call]:
        neutral["tool_calls"] = calls
    return neutral


def _texts(number: int, role: str, content: Any) -> tuple[list[str], list[str]]:
    """The texts of the content's parts, and apart from them those of its reasoning."""
    if isinstance(content, str):
        return [content] if content else [], []
    texts: list[str] = []
    thoughts: list[str] = []
    for part in content if isinstance(content, list | tuple) else [content]:
        key = (
            next((k for k in _TEXT_KEYS if k in part), None) if isinstance(part, Mapping) else None
        )
        is_part = isinstance(part, Mapping) and (part.get("type") or isinstance(content, list))
        text = part[key] if key and (is_part or role != "tool") else part
        if key == "thinking" and isinstance(text, list):  # Mistral's has parts of its own
            text = "".join(_texts(number, role, text)[0])
        if isinstance(text, str | None):
            (thoughts if key == "thinking" else texts).append(text or "")
        elif role == "tool" and not _is_media(part):  # a result that was never made text
            return [json.dumps(content, ensure_ascii=False, default=str)], []
        else:
            raise PromptError(f"Message {number} has content that is not text: {quote(content)}.")
    return [] if content is None else texts, thoughts


def _is_media(part: Any) -> bool:
    kind = str(part.get("type")) if isinstance(part, Mapping) else ""
    return kind.removeprefix("input_").removesuffix("_url") in ("image", "audio", "video", "file")


def _call(number: int, given: Any) -> dict[str, Any]:
    call = as_mapping(given) or {}
    function = as_mapping(call.get("function") or call)
    if not (function and isinstance(function.get("name"), str | None)):
        raise PromptError(f"Message {number} has a tool call with no function: {quote(given)}.")
    # Templates that print the whole function would show its keys, so their order is kept.
    own = {k: v for k, v in function.items() if v is not None} if function is not call else {}
    sent = function.get("arguments")
    own |= {"name": function.get("name") or "", "arguments": _arguments(sent)}
    others = {k: v for k, v in call.items() if v not in (None, "") and k not in own}
    if isinstance(sent, str) and sent.lstrip().startswith("{"):
        others[AS_SENT] = sent
    return others | {"type": call.get("type") or "function", "function": own}


def _arguments(given: Any) -> Any:
    """An object. What is not one stays text, as it came."""
    if isinstance(given, Mapping):
        return dict(given)
    text = given if isinstance(given, str) else json.dumps(given, default=str)
    try:
        parsed = read_json(text.strip() or "null")
        parsed = read_json(parsed) if isinstance(parsed, str) else parsed  # encoded twice
    except ValueError:
        return text
    if "\\ud" in text.lower():  # half of a surrogate pair can't be encoded, so it stays an escape
        parsed = with_strings(parsed, lambda each: each.encode(errors="backslashreplace").decode())
    return parsed if isinstance(parsed, dict) else {} if parsed is None else text


def _match_ids(number: int, calls: list[dict[str, Any]], results: Sequence[Neutral]) -> None:
    """Templates find a result's function by id. Without ids, names decide, and then the order."""
    ids = {str(call.get("id")) for call in calls if "id" in call}
    answered = {str(result.get("tool_call_id")) for result in results} & ids
    waiting = dict(enumerate(c for c in calls if str(c.get("id")) not in answered))
    by_name: dict[str, list[int]] = {}
    for place, call in reversed(waiting.items()):
        by_name.setdefault(call["function"]["name"], []).append(place)
    for place, call in enumerate(calls):
        call.setdefault("id", f"call_{number}_{place}")
    for result in results:
        if waiting and str(result.get("tool_call_id")) not in ids:
            named = by_name.get(str(result.get("name")))
            place = named.pop() if named else -1
            call = waiting.pop(place if place in waiting else next(iter(waiting)))
            call["id"] = result["tool_call_id"] = result.get("tool_call_id") or call["id"]
