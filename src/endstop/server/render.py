"""Render: from an OpenAI request to token ids and resolved settings. It needs no weights."""

from dataclasses import dataclass, field
from typing import Any

from endstop.checkpoint import Checkpoint
from endstop.checkpoint.turns import tokens_after_turn
from endstop.contract import layers
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.limits import MAX_SAMPLES
from endstop.contract.params import SAMPLING_VALUES, SamplingParams, as_params
from endstop.contract.request import Request
from endstop.prepare import PreparedRequest, Preparer
from endstop.server import parsing, spellings
from endstop.server.bodies import Chat, ChatBody, CompletionBody, GenerateBody, OpenAiBody


@dataclass(frozen=True)
class Policy:
    """The server's config, and how far a request may depart from it."""

    params: SamplingParams = field(default_factory=SamplingParams)
    validation_params: SamplingParams | None = None
    enforce: bool = False
    parses_reasoning: bool = True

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
    parser: parsing.Parser | None = None  # a chat's, in its first state
    only_echoes: bool = False  # one token is sampled for the prompt's sake, and not shown
    requests: list[PreparedRequest] = field(default_factory=list)  # one for each prompt


class Renderer:
    """Reads OpenAI's request bodies into prepared requests, under the server's policy."""

    def __init__(self, checkpoint: Checkpoint, context_length: int, policy: Policy) -> None:
        self.checkpoint, self.context_length, self.policy = checkpoint, context_length, policy
        specials = {checkpoint.token_bytes[token] for token in checkpoint.special_token_ids}
        self._tags_are_special = any(tag.encode() in specials for tag in parsing.TAGS)

    def render(self, body: CompletionBody | ChatBody) -> Rendered:
        return self._chat(body) if isinstance(body, ChatBody) else self._completion(body)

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

    def chat_request(
        self, chat: Chat, params: SamplingParams | None = None, context_length: int | None = None
    ) -> Request:
        """Earlier turns keep their exact ids, where the messages carry them."""
        names = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        own = chat.model_dump(include=names, exclude_none=True)
        arguments = (chat.chat_template_kwargs or {}) | own
        messages, prefix = chat.messages or [], chat.required_prefix_token_ids
        for place, message in reversed(list(enumerate(messages))):
            if message.get("role") == "assistant" and (prefix := prefix or _recorded_ids(message)):
                prefix = self.checkpoint.render(prefix)
                around = messages[:place], messages[place + 1 :], chat.tools, arguments
                after = tokens_after_turn(self.checkpoint, prefix[-1], *around, context_length)
                return Request(prefix + after, params)
        if prefix:
            raise PromptError(
                "required_prefix_token_ids needs an assistant message, whose tokens they are."
            )
        return Request(messages, params, tools=chat.tools, chat_template_kwargs=arguments)

    def _completion(self, body: CompletionBody) -> Rendered:
        asked = body.logprobs
        top_count = 0 if asked is True else None if asked is False else asked
        settings = spellings.settings_of(body)
        if only_echoes := bool(body.echo) and settings.get("max_tokens") == 0:
            settings["max_tokens"] = 1
        of_prompt = top_count if body.echo else None
        own = as_params(settings, logprobs=top_count, prompt_logprobs=of_prompt)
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
        if body.top_logprobs and not body.logprobs:
            raise SettingError("top_logprobs needs logprobs to be true.")
        settings = spellings.settings_of(body)
        settings["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        forced_call = _forced_call_schema(body)
        parser = parsing.Parser(
            reasoning=self.policy.parses_reasoning,
            tools=bool(body.tools) and body.tool_choice != "none",
            most_calls=1 if body.parallel_tool_calls is False else None,
        )
        if forced_call:
            if SamplingParams(**settings).constraint:
                raise SettingError("A tool_choice that forces a call cannot go with a constraint.")
            settings["json_schema"], parser.mode = forced_call, "bare call"
        if self._tags_are_special:
            settings.setdefault("skip_special_tokens", False)
        request = self.chat_request(body, SamplingParams(**settings), self.context_length)
        prepared = self.prepare(request, body)
        prompt, params = prepared.sample.prompt_token_ids, prepared.resolved
        if not params.constraint:
            if parser.reasoning and _opens_reasoning(self.checkpoint, prompt):
                parser.mode = "reasoning"
        elif not forced_call:  # the whole output is the constrained answer
            parser = parsing.Parser(reasoning=False, tools=parser.tools)
        return Rendered(body, [prompt], params, parser, requests=[prepared])


def _sampling_values(*stack: SamplingParams) -> dict[str, Any]:
    params = layers.resolve(*stack)
    names = (*SAMPLING_VALUES, "beam_width")
    given = {name: value for name, value in params.given().items() if name in names}
    return {"temperature": params.temperature} | given


def _recorded_ids(message: dict[str, Any]) -> list[int] | None:
    parts = [message.get("prompt_token_ids"), message.get("generation_token_ids")]
    if not any(parts):
        return None
    if not all(isinstance(part, list) and all(type(t) is int for t in part) for part in parts):
        raise PromptError(
            "A message needs prompt_token_ids and generation_token_ids, as lists of ids."
        )
    return [token for part in parts for token in part or ()]


def _opens_reasoning(checkpoint: Checkpoint, prompt: list[int]) -> bool:
    return checkpoint.text_of(prompt[-12:]).rstrip().endswith(parsing.THINK)


def _forced_call_schema(body: ChatBody) -> dict[str, Any] | None:
    if body.tool_choice in (None, "none", "auto"):
        return None
    functions = [tool.get("function") for tool in body.tools or ()]
    named = [f for f in functions if isinstance(f, dict) and isinstance(f.get("name"), str)]
    match body.tool_choice:
        case {"function": {"name": name}}:
            named = [each for each in named if each["name"] == name]
        case dict():
            named = []
    if not named:
        raise SettingError("tool_choice names no function that is in tools. Add it there.")
    schemas = [each.get("parameters") or {"type": "object"} for each in named]
    calls = []
    for each, schema in zip(named, schemas, strict=True):
        properties = {"name": {"const": each["name"]}, "arguments": schema}
        calls.append({"type": "object", "properties": properties, "required": list(properties)})
    # References inside a function's parameters point at the root.
    defs = [each.get("$defs") for each in schemas if isinstance(each, dict)]
    shared = {k: v for each in defs if isinstance(each, dict) for k, v in each.items()}
    return {"anyOf": calls, "$defs": shared}
