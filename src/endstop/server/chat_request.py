"""`ChatRequest`: a chat as the server runs it, whichever dialect it came in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from endstop.contract.params import SamplingParams, as_params
from endstop.server.bodies import History, TemplateOptions, Truncation


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """Messages, tools and `tool_choice` are as a `Request` takes them."""

    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    params: SamplingParams = field(default_factory=SamplingParams)  # the request's own layer
    lifts_constraint: bool = False  # whether it asks for plain text, whatever the config has
    has_reply_format: bool = False  # whether its json_schema leaves the model free to call a tool
    reasons_freely: bool = False  # whether a constraint leaves the model free to open reasoning

    template_arguments: dict[str, Any] = field(default_factory=dict)
    required_prefix: list[int] | None = None
    history: History | None = None  # for this and the next, `None` leaves it to the server
    escapes: bool | None = None
    adds_bos: bool = False
    truncation: Truncation = field(default_factory=Truncation)

    previous_id: str | None = None  # of a reply whose history goes after the instructions
    instructions: int = 0  # how many first messages belong to this request alone
    is_stored: bool = False  # whether a later request may give this one's reply as `previous_id`

    @classmethod
    def of(
        cls, options: TemplateOptions, arguments: dict[str, Any] | None = None, **fields: Any
    ) -> Self:
        """`arguments` are the template's as the dialect implies them. Explicit ones win."""
        names = {"add_generation_prompt", "continue_final_message", "reasoning_effort", "documents"}
        implied = {name: value for name, value in (arguments or {}).items() if value is not None}
        named = options.model_dump(include=names, exclude_none=True)
        if effort := (implied | named).get("reasoning_effort"):  # as in vLLM
            implied.setdefault("enable_thinking", effort != "none")
        if "enable_thinking" in implied:  # which DeepSeek's templates call `thinking`
            implied["thinking"] = implied["enable_thinking"]
        own: dict[str, Any] = {
            "template_arguments": implied | (options.chat_template_kwargs or {}) | named,
            "required_prefix": options.required_prefix_token_ids,
            "history": options.history,
            "escapes": options.escape_control_tokens,
        }
        return cls(**own | fields)

    def after(self, earlier: Sequence[dict[str, Any]]) -> Self:
        first, rest = self.messages[: self.instructions], self.messages[self.instructions :]
        return replace(self, messages=[*first, *earlier, *rest], previous_id=None)

    def escaping(self) -> Self:
        """With control tokens kept as text, unless the request says otherwise."""
        return replace(self, escapes=self.escapes is not False)

    def with_logprobs(self) -> Self:
        return replace(self, params=as_params(self.params, logprobs=self.params.logprobs or 0))
