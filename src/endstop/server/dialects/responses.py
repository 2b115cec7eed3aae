"""OpenAI's /v1/responses: from its body to a `ChatRequest`."""

import re
from typing import Any, Literal

from pydantic import StrictInt

from endstop.contract.errors import PromptError, SettingError
from endstop.contract.names import quote
from endstop.server import spellings
from endstop.server.bodies import History, Objects, SettingsBody, Strings, TemplateOptions
from endstop.server.chat_request import ChatRequest
from endstop.server.dialects import blocks

_HISTORIES: dict[str | None, History] = {"current_turn": "template", "all_turns": "sampled"}
_REASONING, _MESSAGE, _CALL = "reasoning", "message", "function_call"
# An item begins another turn if the last one already has any of these.
_BEGINS_AFTER = {_REASONING: {"content", "tool_calls"}, _MESSAGE: {"content"}, _CALL: set()}
_OWN_ITEM_ID = re.compile(r"(?:rs|msg|fc)_([0-9a-f]{32})x\d+")  # as responses_reply.py writes it


class Reasoning(blocks.Options):
    """The whole reasoning is given, so the fields about a summary have no effect."""

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: Literal["standard"] | None = None
    experimental: dict[str, None] | None = None


class Text(blocks.Options):
    """The format of the answer."""

    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ResponsesBody(SettingsBody, TemplateOptions):
    """The body of /v1/responses."""

    input: str | Objects | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: StrictInt | None = None
    reasoning: Reasoning | None = None
    text: Text | None = None
    include: Strings | None = None
    top_logprobs: StrictInt | None = None
    metadata: dict[str, Any] | None = None
    # Nothing is ever dropped: a prompt that is too long is refused under "auto" too.
    truncation: Literal["auto", "disabled"] | None = None

    @property
    def shows_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())


def read(body: ResponsesBody) -> ChatRequest:
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not (given or instructions or body.previous_response_id):
        raise PromptError("input is empty. Give text, or a list of items.")
    reasoning, form = body.reasoning or Reasoning(), (body.text or Text()).format
    constraint = spellings.formatted(form, "text.format")
    params = blocks.one_sample(
        spellings.settings_of(body),
        max_tokens=body.max_output_tokens,
        logprobs=(body.top_logprobs or 0) if body.shows_logprobs else None,
        **constraint,
    )
    return ChatRequest.of(
        body,
        {"reasoning_effort": reasoning.effort},
        messages=[*instructions, *_messages(given or [])],
        tools=[*map(_tool, body.tools or ())],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        params=params,
        lifts_constraint=form == {"type": "text"} or spellings.lifts_constraint(body),
        has_reply_format=bool(constraint),
        reasons_freely=True,
        history=body.history or _HISTORIES.get(reasoning.context),
        previous_id=body.previous_response_id,
        instructions=len(instructions),
        is_stored=body.store is not False,
    ).escaping()


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise blocks.hosted_tool(tool)
    nested = tool.get("function")  # as chat completions spell it
    return blocks.function_tool(nested if isinstance(nested, dict) else tool, "parameters")


def _messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The items of one turn become one message."""
    messages: list[dict[str, Any]] = []
    turn: dict[str, Any] = {}  # the last, unless a message has come since
    turns_reply = None
    for number, item in enumerate(items):
        place, kind = f"input.{number}", item.get("type") or _MESSAGE
        if kind in (_REASONING, _CALL) or (kind, item.get("role")) == (_MESSAGE, "assistant"):
            own_id = _OWN_ITEM_ID.fullmatch(str(item.get("id")))
            reply = own_id and own_id[1]
            # Our ids tell which reply an item is of. Without them, the order of the items does.
            is_in_order = turn and messages[-1] is turn and not turn.keys() & _BEGINS_AFTER[kind]
            if not (turn and (reply == turns_reply if reply and turns_reply else is_in_order)):
                messages.append(turn := {"role": "assistant"})
            turns_reply = reply
            _add_to(turn, kind, item, place)
        elif kind == _MESSAGE and "role" in item:
            content, turn = _text(place, item.get("content"), "\n"), {}
            messages.append({"role": item["role"], "content": content})
        elif kind == "function_call_output":
            content = _text(place, item.get("output"), "\n")
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
            )
        elif kind == "item_reference" or (kind == _MESSAGE and "id" in item):
            raise SettingError(f"{place} refers to an item by id. Send it whole, with store false.")
        elif kind == _MESSAGE:
            raise PromptError(f"{place} needs a 'role' and a 'content': {quote(item)}.")
        else:
            raise SettingError(
                f"{place} has the type {quote(kind)}. This server takes messages, reasoning, "
                "function calls and their outputs, and runs no hosted tools."
            )
    return messages


def _add_to(turn: dict[str, Any], kind: str, item: dict[str, Any], place: str) -> None:
    if kind == _CALL:
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        turn.setdefault("tool_calls", []).append(call)
    else:
        key = "reasoning_content" if kind == _REASONING else "content"
        turn[key] = turn.get(key, "") + _text(place, item.get("content") or item.get("summary"), "")


def _text(place: str, content: Any, between: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise blocks.not_text(place, part)
    return between.join(texts)
