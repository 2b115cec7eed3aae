"""OpenAI's /v1/chat/completions, with vLLM's fields. Its reply is in server/replies.py."""

from typing import Any

from endstop.contract.errors import SettingError
from endstop.contract.params import as_params
from endstop.server import spellings
from endstop.server.bodies import ChatBody, CompletionBody
from endstop.server.chat_request import ChatRequest
from endstop.server.dialects.blocks import hosted_tool


def read(body: ChatBody) -> ChatRequest:
    if body.top_logprobs and not body.logprobs:
        raise SettingError("top_logprobs needs logprobs to be true.")
    if body.echo:
        raise SettingError("echo is not supported on a chat. Leave it out, or set it to false.")
    for tool in body.tools or ():
        if tool.get("type") not in (None, "function") and not tool.keys() & {"function", "name"}:
            raise hosted_tool(tool)
    top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params = as_params(spellings.settings_of(body), logprobs=top_logprobs)
    return ChatRequest.of(
        body,
        messages=[*map(_with_todays_role, body.messages)],
        params=params,
        lifts_constraint=spellings.lifts_constraint(body),
        has_reply_format=bool(spellings.formatted(body.response_format)),
        adds_bos=bool(body.add_special_tokens),
        truncation=body.truncation,
        **_tools_of(body),
    )


def neutral(body: CompletionBody | ChatBody) -> CompletionBody | ChatRequest:
    return read(body) if isinstance(body, ChatBody) else body


def _tools_of(body: ChatBody) -> dict[str, Any]:
    """`functions` is the older spelling, in which a reply has one call at most."""
    if not body.functions:
        chosen = {"tool_choice": body.tool_choice, "parallel_tool_calls": body.parallel_tool_calls}
        return {"tools": body.tools or [], **chosen}
    if body.tools:
        raise SettingError("Give either tools or functions, not both.")
    choice = body.function_call
    return {
        "tools": [{"type": "function", "function": each} for each in body.functions],
        "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
        "parallel_tool_calls": False,
    }


def _with_todays_role(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"role": "tool"} if message.get("role") == "function" else message
