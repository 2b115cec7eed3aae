"""Anthropic's /v1/messages: from its body to a `ChatRequest`."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from endstop.contract.errors import PromptError, SettingError
from endstop.contract.names import quote
from endstop.server import spellings
from endstop.server.bodies import Objects, SettingsBody, Strings, TemplateOptions
from endstop.server.chat_request import ChatRequest
from endstop.server.dialects import blocks

# Claude Code begins its system prompt with this line, and changes it in each request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")


class Thinking(blocks.Options):
    """Whether the model reasons, and for how long."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: StrictInt | None = None
    display: str | None = None


class OutputConfig(blocks.Options):
    """The format of the answer, and the effort of the reasoning."""

    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(SettingsBody, TemplateOptions):
    """The body of /v1/messages, and of its count_tokens."""

    messages: Annotated[Objects, Field(min_length=1)]
    system: str | Objects | None = None
    stop_sequences: Strings | None = None
    tools: Objects | None = None
    tool_choice: dict[str, Any] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # the earlier place of output_config.format
    context_management: dict[str, Objects | None] | None = None


def read(body: MessagesBody) -> ChatRequest:
    for edit in (body.context_management or {}).get("edits") or ():
        if not str(edit.get("type")).startswith("clear_thinking"):  # which `history` decides
            raise SettingError(f"context_management cannot do {quote(edit.get('type'))} here.")
    config, thinking = body.output_config or OutputConfig(), body.thinking
    constraint = spellings.formatted(config.format or body.output_format, "output_config.format")
    params = blocks.one_sample(
        spellings.settings_of(body),
        stop=body.stop_sequences,
        thinking_budget=thinking and thinking.budget_tokens,
        **constraint,
    )
    messages = [*_system("system", body.system), *_messages(body.messages)]
    if not messages:
        raise PromptError("messages has no content.")
    thinks = None if thinking is None else thinking.type != "disabled"
    arguments = {"reasoning_effort": config.effort, "enable_thinking": thinks}
    if messages[-1]["role"] == "assistant":
        arguments["continue_final_message"] = not body.add_generation_prompt
    is_serial = (body.tool_choice or {}).get("disable_parallel_tool_use")
    return ChatRequest.of(
        body,
        arguments,
        messages=messages,
        tools=[*map(_tool, body.tools or ())],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=False if is_serial else None,
        params=params,
        lifts_constraint=spellings.lifts_constraint(body),
        has_reply_format=bool(constraint),
        reasons_freely=True,
    ).escaping()


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        raise blocks.hosted_tool(tool)
    return blocks.function_tool(tool, "input_schema", "input_examples")


def _tool_choice(choice: dict[str, Any] | None) -> Any:
    match choice:
        case None:
            return None
        case {"type": "auto" | "none" as mode}:
            return mode
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": name}:
            return {"function": {"name": name}}
    raise SettingError(
        f"tool_choice should have the type auto, any, none, or tool with a name: {quote(choice)}."
    )


def _system(place: str, content: Any) -> Iterator[dict[str, Any]]:
    texts = [_BILLING_LINE.sub("", text) for text in _texts(place, content)]
    if text := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": text}


def _messages(given: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """As in Anthropic's API, assistant messages in a row are one turn."""
    for role, run in groupby(enumerate(given), lambda each: each[1].get("role")):
        contents = [(f"messages.{number}", message.get("content")) for number, message in run]
        if role == "assistant":
            yield _assistant(contents)
        elif role in ("user", "system"):
            read_one = _user if role == "user" else _system
            yield from (message for each in contents for message in read_one(*each))
        else:
            raise PromptError(f"{contents[0][0]} should have the role user, assistant or system.")


def _assistant(contents: list[tuple[str, Any]]) -> dict[str, Any]:
    texts, thoughts, calls = list[str](), [], []
    for place, block in ((place, each) for place, content in contents for each in _blocks(content)):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                calls.append({"id": block.get("id"), "type": "function", "function": function})
            case {"type": "redacted_thinking"}:  # only its maker can read it
                pass
            case _:
                texts += _texts(place, [block])
    said = {"content": "".join(texts), "reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"role": "assistant", **said}


def _user(place: str, content: Any) -> Iterator[dict[str, Any]]:
    """The results come first, since templates need them right after their calls."""
    texts: list[str] = []
    for block in _blocks(content):
        match block:
            case {"type": "tool_result"}:
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id")}
                result["content"] = "\n".join(_texts(place, block.get("content")))
                yield result | ({"is_error": True} if block.get("is_error") else {})
            case _:
                texts += _texts(place, [block])
    if texts or not content:
        yield {"role": "user", "content": "\n".join(texts)}


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [] if content is None else [content]


def _texts(place: str, content: Any) -> Iterator[str]:
    for block in _blocks(content):
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                yield text
            case _:
                raise blocks.not_text(place, block)
