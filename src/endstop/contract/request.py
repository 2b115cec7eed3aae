"""`Request`: a prompt with settings of its own."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any

from pydantic import TypeAdapter, ValidationError

from endstop.contract.errors import PromptError, SettingError
from endstop.contract.names import quote
from endstop.contract.params import ParamsLike, as_params
from endstop.contract.values import Switch, plain

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

_SWITCH: TypeAdapter[bool] = TypeAdapter(Switch)


class Request:
    """Text, token ids or chat messages, with settings that take precedence over all others.

    `tools` and `chat_template_kwargs` go to the chat template. Beside token ids, `tools` only say
    how calls are read and constrained. `tool_choice` and `parallel_tool_calls` are OpenAI's.
    """

    # For a request that an earlier release pickled.
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    escape_control_tokens: bool = False

    def __init__(
        self,
        prompt: Prompt,
        params: ParamsLike = None,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        escape_control_tokens: bool = False,
        **settings: Any,
    ) -> None:
        self.prompt: Prompt = plain(prompt)
        self.params = as_params(params, **settings)
        self.tools = tools
        self.chat_template_kwargs = chat_template_kwargs
        self.tool_choice = tool_choice
        self.parallel_tool_calls = _switch("parallel_tool_calls", parallel_tool_calls)
        self.escape_control_tokens = bool(_switch("escape_control_tokens", escape_control_tokens))

    @property
    def has_messages(self) -> bool:
        return (
            isinstance(self.prompt, Sequence) and bool(self.prompt) and is_message(self.prompt[0])
        )

    def __repr__(self) -> str:
        return f"Request({quote(self.prompt)}, {self.params!r})"


def _switch(name: str, value: Any) -> bool | None:
    """Read as a setting is, so that the text "false" is not true."""
    try:
        return None if value is None else _SWITCH.validate_python(value)
    except ValidationError:
        raise SettingError(f"{name} should be true or false, not {quote(value)}.") from None


def is_message(value: Any) -> bool:
    """A mapping, or an object of OpenAI's SDK."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


Prompts = Prompt | Request | Iterable[Prompt | Request]


def as_requests(prompts: Prompts) -> list[Request]:
    """A list of requests from one prompt or many."""
    given = plain(prompts)
    if isinstance(given, str | Request):
        given = [given]
    elif not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
        raise PromptError(
            f"A prompt is text, token ids, a list of messages or a Request, not {quote(given)}."
        )
    items = [plain(item) for item in given]
    if items and (isinstance(items[0], Number) or is_message(items[0])):
        items = [items]
    return [item if isinstance(item, Request) else Request(item) for item in items]
