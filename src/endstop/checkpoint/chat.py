"""Chat messages to text, through the checkpoint's template."""

import contextlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from endstop.contract.errors import PromptError
from endstop.contract.names import near_miss, quote
from endstop.contract.request import Messages

_ROLES = ("system", "user", "assistant", "tool")
# These steer `apply_chat_template` itself, and never reach the template.
_NOT_TEMPLATE_ARGUMENTS = {
    *("chat_template", "conversation", "max_length", "messages", "padding", "return_dict"),
    *("return_assistant_tokens_mask", "return_tensors", "tokenize", "tokenizer_kwargs"),
    *("tools", "truncation"),
}


def render_chat(
    tokenizer: Any,
    messages: Messages,
    tools: Sequence[Any] | None,
    arguments: Mapping[str, Any] | None,
) -> str:
    if not tokenizer.chat_template:
        raise PromptError(
            "This checkpoint has no chat template. Give a text prompt, or a chat_template."
        )
    if not isinstance(arguments, Mapping | None):
        raise PromptError(f"chat_template_kwargs should be a mapping, not {quote(arguments)}.")
    options = dict(arguments or {})
    if reserved := sorted(_NOT_TEMPLATE_ARGUMENTS & options.keys()):
        raise PromptError(f"chat_template_kwargs may not set {', '.join(reserved)}.")
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    conversation = [_for_template(number, message) for number, message in enumerate(messages)]
    try:
        if tools and "tools" not in tokenizer.get_chat_template(tools=tools):
            warnings.warn("This chat template does not show tools to the model.", stacklevel=2)
        text: str = tokenizer.apply_chat_template(
            conversation, tools=tools or None, tokenize=False, **options
        )
    except Exception as error:  # a template can raise anything
        raise PromptError(f"The chat template refused these messages: {error}") from error
    return text


def _for_template(number: int, message: Any) -> dict[str, Any]:
    """Templates expect text content and parsed tool arguments; OpenAI clients send neither."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"Message {number} needs a 'role' and a 'content': {quote(message)}.")
    if message["role"] not in _ROLES and (meant := near_miss(message["role"], _ROLES)):
        warning = f"The role {message['role']!r} goes to the template as it is."
        warnings.warn(f"{warning} Did you mean {meant!r}?", stacklevel=2)
    shaped = {key: value for key, value in message.items() if value is not None}
    if "content" not in shaped and shaped["role"] != "assistant":
        raise PromptError(f"Message {number} has no 'content': {quote(message)}.")
    shaped["content"] = _content_text(number, shaped.get("content", ""))
    if isinstance(shaped.get("tool_calls"), list):
        shaped["tool_calls"] = [_with_parsed_arguments(call) for call in shaped["tool_calls"]]
    return shaped


def _content_text(number: int, content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise PromptError(f"Message {number} has content that is not text: {quote(content)}.")
    return "\n".join(map(str, texts))


def _with_parsed_arguments(call: Any) -> Any:
    # Arguments that are parsed already, or are not JSON, go to the template as they are.
    with contextlib.suppress(KeyError, TypeError, ValueError):
        arguments = json.loads(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
