"""OpenAI's /v1/responses: from its body to a `ChatRequest`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictInt

from endstop.contract.errors import PromptError, SettingError
from endstop.contract.names import quote
from endstop.server import spellings
from endstop.server.bodies import History, Objects, SettingsBody, Strings, TemplateOptions
from endstop.server.chat_request import ChatRequest
from endstop.server.dialects import blocks

_HISTORIES: dict[str | None, History] = {"current_turn": "template", "all_turns": "sampled"}
# An assistant's turn is these items, in this order.
_REASONING, _MESSAGE, _CALL = "reasoning", "message", "function_call"


class Reasoning(BaseModel):
    """The whole reasoning is given, so the fields about a summary have no effect."""

    model_config = ConfigDict(extra="forbid")

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    mode: Literal["standard"] | None = None
    experimental: dict[str, None] | None = None


class Text(BaseModel):
    """The format of the answer."""

    model_config = ConfigDict(extra="forbid")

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
    thinks = None if reasoning.effort is None else reasoning.effort != "none"
    return ChatRequest.of(
        body,
        blocks.template_arguments(reasoning.effort, thinks),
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


def _messages(items: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The items of one turn become one message."""
    turn: dict[str, Any] = {}
    for number, item in enumerate(items):
        place, kind = f"input.{number}", item.get("type") or _MESSAGE
        is_said = kind in (_REASONING, _CALL) or (kind, item.get("role")) == (_MESSAGE, "assistant")
        is_next_turn = kind == _REASONING and turn.keys() - {"reasoning_content"}
        if turn and (not is_said or is_next_turn or (kind == _MESSAGE and "content" in turn)):
            yield {"role": "assistant"} | turn
            turn = {}
        if kind == _REASONING:
            text = _text(place, item.get("content") or item.get("summary"), "")
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text
        elif kind == _CALL:
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            call = {"id": item.get("call_id"), "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        elif is_said:
            turn["content"] = _text(place, item.get("content"), "")
        elif kind == _MESSAGE and "role" in item:
            yield {"role": item["role"], "content": _text(place, item.get("content"), "\n")}
        elif kind == "function_call_output":
            content = _text(place, item.get("output"), "\n")
            yield {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        elif kind == "item_reference" or (kind == _MESSAGE and "id" in item):
            raise SettingError(f"{place} refers to an item by id. Send it whole, with store false.")
        elif kind == _MESSAGE:
            raise PromptError(f"{place} needs a 'role' and a 'content': {quote(item)}.")
        else:
            raise SettingError(
                f"{place} has the type {quote(kind)}. This server takes messages, reasoning, "
                "function calls and their outputs, and runs no hosted tools."
            )
    if turn:
        yield {"role": "assistant"} | turn


def _text(place: str, content: Any, between: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content or ""]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise blocks.not_text(place, part)
    return between.join(texts)
