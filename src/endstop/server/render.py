"""Render: from an OpenAI request to token ids and resolved settings. It needs no weights."""

from dataclasses import dataclass, field
from typing import Any

from endstop.backends.samples import make_sample
from endstop.checkpoint import Checkpoint
from endstop.checkpoint.turns import tokens_after_turn
from endstop.contract import layers
from endstop.contract.errors import PromptError, SettingError
from endstop.contract.limits import MAX_SAMPLES
from endstop.contract.params import SamplingParams, as_params
from endstop.contract.request import Request
from endstop.server import parsing, spellings
from endstop.server.bodies import Chat, ChatBody, CompletionBody

_SAMPLING_VALUES = ("temperature", *layers.FILTERS, *layers.PENALTIES, "logit_bias", "beam_width")


@dataclass(frozen=True)
class Policy:
    """The server's config, and how far a request may depart from it."""

    params: SamplingParams = field(default_factory=SamplingParams)
    validation_params: SamplingParams | None = None
    enforce: bool = False
    parses_reasoning: bool = True


@dataclass(frozen=True)
class Rendered:
    body: CompletionBody | ChatBody
    prompts: list[list[int]]
    params: SamplingParams
    parser: parsing.Parser | None = None  # a chat's, in its first state
    only_echoes: bool = False  # one token is sampled for the prompt's sake, and not shown


class Renderer:
    def __init__(self, checkpoint: Checkpoint, context_length: int, policy: Policy) -> None:
        self.checkpoint, self.context_length, self._policy = checkpoint, context_length, policy
        specials = {checkpoint.token_bytes[token] for token in checkpoint.special_token_ids}
        self._tags_are_special = any(tag.encode() in specials for tag in parsing.TAGS)

    def render(self, body: CompletionBody | ChatBody) -> Rendered:
        rendered = self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        if len(rendered.prompts) * rendered.params.n > MAX_SAMPLES:
            raise SettingError(f"Prompts times n is over the limit of {MAX_SAMPLES:,} samples.")
        for prompt in rendered.prompts:
            make_sample(self.checkpoint, self.context_length, prompt, rendered.params)
        return rendered

    def layered(self, own: SamplingParams) -> SamplingParams:
        """A request's settings over the config's, resolved."""
        policy = self._policy
        configs = [policy.params, *filter(None, [policy.validation_params])]
        for config in configs:
            params, fixed = layers.resolve(config, own), layers.resolve(config)
            if not policy.enforce or _sampling_values(params) == _sampling_values(fixed):
                # The config's seed is the LLM's, which mixes it with the arrival number.
                return spellings.with_explicit_values(
                    SamplingParams(**params.given() | {"seed": own.seed})
                )
        asked = _sampling_values(layers.resolve(policy.params, own))
        allowed = " or ".join(
            dict.fromkeys(str(_sampling_values(layers.resolve(c))) for c in configs)
        )
        raise SettingError(f"This server enforces {allowed}, and the request asks for {asked}.")

    def text_prompt(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.checkpoint.render(text if add_special_tokens else self.checkpoint.encode(text))

    def chat_prompt(self, chat: Chat) -> list[int]:
        """Earlier turns keep their exact ids, where the messages carry them."""
        names = {"add_generation_prompt", "continue_final_message", "reasoning_effort"}
        arguments = (chat.chat_template_kwargs or {}) | chat.model_dump(
            include=names, exclude_none=True
        )
        messages, prefix = chat.messages or [], chat.required_prefix_token_ids
        for place, message in reversed(list(enumerate(messages))):
            if message.get("role") == "assistant" and (prefix := prefix or _recorded_ids(message)):
                prefix = self.checkpoint.render(prefix)
                around = messages[:place], messages[place + 1 :], chat.tools, arguments
                return prefix + tokens_after_turn(self.checkpoint, prefix[-1], *around)
        if prefix:
            raise PromptError("required_prefix_token_ids needs an assistant message to stand for.")
        return self.checkpoint.render(
            Request(messages, tools=chat.tools, chat_template_kwargs=arguments)
        )

    def _completion(self, body: CompletionBody) -> Rendered:
        top_count = (
            0 if body.logprobs is True else None if body.logprobs is False else body.logprobs
        )
        settings = spellings.settings_of(body)
        if only_echoes := bool(body.echo) and settings.get("max_tokens") == 0:
            settings["max_tokens"] = 1
        own = as_params(
            settings,
            logprobs=top_count,
            prompt_logprobs=top_count if body.echo else None,
        )
        given: Any = body.prompt
        one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [
            self.text_prompt(each, body.add_special_tokens)
            if isinstance(each, str)
            else self.checkpoint.render(each)
            for each in ([given] if one else given[: MAX_SAMPLES + 1])
        ]
        return Rendered(body, prompts, self.layered(own), only_echoes=only_echoes)

    def _chat(self, body: ChatBody) -> Rendered:
        if body.top_logprobs and not body.logprobs:
            raise SettingError("top_logprobs needs logprobs to be true.")
        settings = spellings.settings_of(body)
        settings["logprobs"] = (body.top_logprobs or 0) if body.logprobs else None
        prompt, forced_call = self.chat_prompt(body), _forced_call_schema(body)
        parser = parsing.Parser(
            reasoning=self._policy.parses_reasoning,
            tools=bool(body.tools) and body.tool_choice != "none",
            most_calls=1 if body.parallel_tool_calls is False else None,
        )
        if forced_call:
            if SamplingParams(**settings).constraint:
                raise SettingError("A tool_choice that forces a call cannot go with a constraint.")
            settings["json_schema"], parser.mode = forced_call, "bare call"
        elif parser.reasoning and _opens_reasoning(self.checkpoint, prompt):
            parser.mode = "reasoning"
        if self._tags_are_special:
            settings.setdefault("skip_special_tokens", False)
        params = self.layered(SamplingParams(**settings))
        if params.constraint and not forced_call:  # the whole output is the constrained answer
            parser = parsing.Parser(reasoning=False, tools=parser.tools)
        return Rendered(body, [prompt], params, parser)


def _sampling_values(params: SamplingParams) -> dict[str, Any]:
    given = {name: value for name, value in params.given().items() if name in _SAMPLING_VALUES}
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
    named = [
        each for each in functions if isinstance(each, dict) and isinstance(each.get("name"), str)
    ]
    match body.tool_choice:
        case {"function": {"name": name}}:
            named = [each for each in named if each["name"] == name]
        case dict():
            named = []
    if not named:
        raise SettingError("tool_choice names no function that is in tools.")
    schemas = [each.get("parameters") or {"type": "object"} for each in named]
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": each["name"]}, "arguments": schema},
            "required": ["name", "arguments"],
        }
        for each, schema in zip(named, schemas, strict=True)
    ]
    # References inside a function's parameters point at the root.
    shared = [
        each["$defs"]
        for each in schemas
        if isinstance(each, dict) and isinstance(each.get("$defs"), dict)
    ]
    return {
        "anyOf": calls,
        "$defs": {name: schema for each in shared for name, schema in each.items()},
    }
