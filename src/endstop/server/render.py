"""Render: from an OpenAI request to token ids and resolved settings. It needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from endstop.chat import notices
from endstop.chat.recorded import render_history
from endstop.chat.reply import ChatReplyReader
from endstop.checkpoint import Checkpoint
from endstop.contract import layers
from endstop.contract.errors import SettingError
from endstop.contract.limits import MAX_SAMPLES
from endstop.contract.params import SAMPLING_VALUES, SamplingParams, as_params
from endstop.contract.request import Request
from endstop.prepare import PreparedRequest, Preparer
from endstop.server import spellings
from endstop.server.bodies import Chat, ChatBody, CompletionBody, GenerateBody, History, OpenAiBody


@dataclass(frozen=True)
class Policy:
    """The server's config, and how far a request may depart from it."""

    params: SamplingParams = field(default_factory=SamplingParams)
    validation_params: SamplingParams | None = None
    enforce: bool = False
    parses_reasoning: bool = True
    history: History = "sampled"  # this and the next are defaults, which a request may change
    escape_control_tokens: bool = False

    def config_for(self, own: SamplingParams) -> SamplingParams:
        """The layer under a request's settings. To enforce, it is the one that they agree with."""
        if not self.enforce:
            return self.params
        configs = [self.params, *filter(None, [self.validation_params])]
        for config in configs:
            if _sampling_values(config, own) == _sampling_values(config):
                return config
        allowed = " or ".join(dict.fromkeys(str(_sampling_values(each)) for each in configs))
        asked = _sampling_values(self.params, own)
        raise SettingError(f"This server enforces {allowed}, not {asked}. Leave those values out.")


@dataclass(frozen=True)
class Rendered:
    """An OpenAI request, prepared, with all else that its reply depends on."""

    body: CompletionBody | ChatBody
    prompts: list[list[int]]
    params: SamplingParams  # resolved
    reader: ChatReplyReader | None = None  # a chat's
    only_echoes: bool = False  # one token is sampled for the prompt's sake, and not shown
    requests: list[PreparedRequest] = field(default_factory=list)  # one for each prompt
    warnings: Sequence[str] = ()


class Renderer:
    """Reads OpenAI's request bodies into prepared requests, under the server's policy."""

    def __init__(self, checkpoint: Checkpoint, context_length: int, policy: Policy) -> None:
        self.checkpoint, self.context_length, self.policy = checkpoint, context_length, policy

    def render(self, body: CompletionBody | ChatBody) -> Rendered:
        with notices.collecting() as warnings:
            rendered = self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        return replace(rendered, warnings=warnings)

    def without_prompts(self, body: CompletionBody | ChatBody, count: int) -> Rendered:
        """The settings alone, at a cost that does not grow with the prompts."""
        own, only_echoes = _own_layer(body)
        preparer, reader = self._preparer(own, body), None
        if isinstance(body, ChatBody):
            request = _with_tools([], own, body)
            reader = preparer.reply_reader(request, [], self.policy.parses_reasoning)
        return Rendered(body, [[]] * count, preparer.resolved, reader, only_echoes)

    def prepare(self, request: Request, body: OpenAiBody | GenerateBody) -> PreparedRequest:
        return self._preparer(request.params, body).prepare(request)

    def _preparer(self, own: SamplingParams, body: OpenAiBody | GenerateBody) -> Preparer:
        config = self.policy.config_for(own)
        if config.constraint and spellings.lifts_constraint(body):
            config = as_params(config.given() | {config.constraint: None})
        return Preparer(self.checkpoint, self.context_length, config, own)

    def prompt_of(
        self, given: str | list[int], add_special_tokens: bool, context_length: int | None = None
    ) -> str | list[int]:
        if isinstance(given, str) and not add_special_tokens:
            return self.checkpoint.encode_within(context_length, given)
        return given

    def chat_prompt(
        self, chat: Chat, context_length: int | None = None, stops: Sequence[str] = ()
    ) -> list[int]:
        """Earlier turns keep their exact ids, where the messages carry them."""
        names = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        own = chat.model_dump(include=names, exclude_none=True)
        arguments = (chat.chat_template_kwargs or {}) | own
        escapes = chat.escape_control_tokens
        escapes = self.policy.escape_control_tokens if escapes is None else escapes
        chat_format, messages = self.checkpoint.chat_format, chat.messages or []
        return render_history(
            chat_format,
            chat_format.chat(messages, chat.tools, arguments, escapes),
            messages,
            context_length=context_length,
            required_prefix=chat.required_prefix_token_ids,
            follows_template=(chat.history or self.policy.history) == "template",
            stops=stops,
        )

    def _completion(self, body: CompletionBody) -> Rendered:
        own, only_echoes = _own_layer(body)
        given: Any = body.prompt
        one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts, preparer = [given] if one else given, self._preparer(own, body)
        if len(prompts) * preparer.resolved.n > MAX_SAMPLES:
            raise SettingError(
                f"Prompts times n is over the limit of {MAX_SAMPLES:,} samples. Send fewer."
            )
        prompts = (self.prompt_of(p, body.add_special_tokens, self.context_length) for p in prompts)
        requests = [preparer.prepare(Request(prompt, own)) for prompt in prompts]
        token_ids = [each.sample.prompt_token_ids for each in requests]
        return Rendered(body, token_ids, requests[0].resolved, None, only_echoes, requests)

    def _chat(self, body: ChatBody) -> Rendered:
        own, _ = _own_layer(body)
        preparer = self._preparer(own, body)
        prompt = self.chat_prompt(body, self.context_length, preparer.resolved.stop)
        reads_reasoning = self.policy.parses_reasoning
        prepared = preparer.prepare(
            _with_tools(prompt, own, body), on_chat_route=True, reads_reasoning=reads_reasoning
        )
        sample = prepared.sample
        assert isinstance(sample.reply, ChatReplyReader)
        prompts = [sample.prompt_token_ids]
        return Rendered(body, prompts, prepared.resolved, sample.reply, requests=[prepared])


def _own_layer(body: CompletionBody | ChatBody) -> tuple[SamplingParams, bool]:
    """The request's settings, and whether it only echoes its prompt."""
    settings = spellings.settings_of(body)
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise SettingError("top_logprobs needs logprobs to be true.")
        top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return as_params(settings, logprobs=top_logprobs), False
    asked = body.logprobs
    top_count = 0 if asked is True else None if asked is False else asked
    if only_echoes := bool(body.echo) and settings.get("max_tokens") == 0:
        settings["max_tokens"] = 1
    of_prompt = top_count if body.echo else None
    return as_params(settings, logprobs=top_count, prompt_logprobs=of_prompt), only_echoes


def _with_tools(prompt: list[int], params: SamplingParams, body: ChatBody) -> Request:
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    return Request(
        prompt, params, tools=body.tools or [], tool_choice=choice, parallel_tool_calls=parallel
    )


def _sampling_values(*stack: SamplingParams) -> dict[str, Any]:
    params = layers.resolve(*stack)
    names = (*SAMPLING_VALUES, "beam_width")
    given = {name: value for name, value in params.given().items() if name in names}
    return {"temperature": params.temperature} | given
