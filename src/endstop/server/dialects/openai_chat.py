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
    if body.tools and body.functions:
        raise SettingError("Give either tools or functions, not both.")
    older = body.function_call
    choice = body.tool_choice or ({"function": older} if isinstance(older, dict) else older)
    tools = body.tools or [{"type": "function", "function": each} for each in body.functions or ()]
    parallel = False if body.functions else body.parallel_tool_calls
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _with_todays_role(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"role": "tool"} if message.get("role") == "function" else message
