"""`SamplingParams`: one layer of settings."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from endstop.contract import limits, values
from endstop.contract.errors import SettingError
from endstop.contract.names import quote, unknown_name
from endstop.contract.values import Integer, Real, Switch

OTHER_SPELLINGS = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "thinking_token_budget": "thinking_budget",  # vLLM
    "max_thinking_tokens": "thinking_budget",  # SGLang
    "return_sampling_mask": "return_kept_sets",  # SGLang
    "routed_experts_prompt_start": "routed_experts_start",  # vLLM
}
# Other libraries' names, which are too far from ours for a "Did you mean" to find.
_INSTEAD = {
    "do_sample": "greedy, or leave it out to sample",
    "num_beams": "beam_width",
    "num_return_sequences": "n",
    "eos_token_id": "stop_token_ids",
    "sampling_params": "the settings themselves, or params",
    "guided_json": "json_schema",
    **dict.fromkeys(("lora_request", "lora_path", "adapter"), "lora, with a loaded adapter's name"),
    "enable_thinking": "it in chat_template_kwargs",
    **dict.fromkeys(
        (
            *("tools", "tool_choice", "parallel_tool_calls"),
            *("chat_template_kwargs", "escape_control_tokens"),
        ),
        "it with chat messages, as on a Request",
    ),
}


class Kind(Enum):
    """What a setting does. Each setting states its kind, and every list of settings is derived."""

    TEMPERATURE = auto()
    FILTER = auto()  # drops unlikely tokens, after the temperature
    PENALTY = auto()  # changes the logits of tokens that have been seen
    BIAS = auto()
    BAN = auto()
    CONSTRAINT = auto()  # structured output; a request has at most one
    STOP = auto()  # adds up across layers
    LENGTH = auto()
    SAMPLES = auto()
    BEAM = auto()
    LOGPROBS = auto()
    DISPLAY = auto()  # changes the text, never the token ids
    CACHE = auto()  # changes what the prefix cache shares, never the sampling
    WEIGHTS = auto()  # chooses the model that is sampled
    SCHEDULING = auto()  # changes when a sample runs, never its tokens
    REASONING = auto()  # this and the next are upheld above the backend, which never sees them
    REPETITION = auto()
    REPLAY = auto()  # data for a trainer; it never changes the distribution
    EXTRA = auto()


class SamplingParams(BaseModel):
    """One layer of settings. `None` means not given, and a setting not given reads as its default.

    The meaning of each setting is in docs/contract.md.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    max_tokens: Annotated[Annotated[Integer, Field(ge=1)] | None, Kind.LENGTH] = None
    """The most tokens to generate. Without it, the room left in the context."""
    min_tokens: Annotated[Integer, Field(ge=0), Kind.LENGTH] = 0
    """Nothing stops a sequence within this many tokens."""
    temperature: Annotated[Real, Field(ge=0), Kind.TEMPERATURE] = 1.0
    """Divides the logits. 0 is greedy."""
    top_k: Annotated[Annotated[Integer, Field(ge=-1)] | None, Kind.FILTER] = None
    """Keep this many of the likeliest tokens. -1 and 0 mean off."""
    top_p: Annotated[Real, Field(gt=0, le=1), Kind.FILTER] = 1.0
    """Keep the fewest likeliest tokens whose mass reaches this."""
    min_p: Annotated[Real, Field(ge=0, le=1), Kind.FILTER] = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    greedy: Annotated[Switch, Kind.TEMPERATURE] = False
    """Temperature 0 and no filters."""
    repetition_penalty: Annotated[Real, Field(gt=0), Kind.PENALTY] = 1.0
    """Scales down the logits of tokens in the prompt or the output."""
    presence_penalty: Annotated[Real, Kind.PENALTY] = 0.0
    """Subtracted from the logits of tokens in the output."""
    frequency_penalty: Annotated[Real, Kind.PENALTY] = 0.0
    """Subtracted from a token's logit for each time it is in the output."""
    logit_bias: Annotated[values.LogitBias | None, Kind.BIAS] = None
    """Added to the logits, by token id."""
    bad_words: Annotated[values.BadWords, Kind.BAN] = ()
    """Words whose last token is banned after the ones before it."""
    n: Annotated[Integer, Field(ge=1, le=limits.MAX_SAMPLES), Kind.SAMPLES] = 1
    """Samples for each prompt."""
    seed: Annotated[Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None, Kind.SAMPLES] = None
    """Makes sampling repeatable."""
    stop: Annotated[values.StopStrings, Kind.STOP] = ()
    """Text that ends a sequence."""
    stop_token_ids: Annotated[values.StopTokenIds, Kind.STOP] = ()
    """Token ids that end a sequence, beside the checkpoint's EOS ids."""
    ignore_eos: Annotated[Switch, Kind.LENGTH] = False
    """Do not stop at the checkpoint's EOS ids."""
    include_stop_str_in_output: Annotated[Switch, Kind.DISPLAY] = False
    """Show the stop string or stop token in the text."""
    skip_special_tokens: Annotated[Switch, Kind.DISPLAY] = True
    """Leave special tokens out of the text."""
    logprobs: Annotated[values.LogprobCount | None, Kind.LOGPROBS] = None
    """0 gives each sampled token's logprob; k adds the top k."""
    prompt_logprobs: Annotated[values.LogprobCount | None, Kind.LOGPROBS] = None
    """The same for the prompt's tokens after the first, always raw."""
    logprobs_mode: Annotated[values.Mode, Kind.LOGPROBS] = "raw"
    """The distribution that logprobs describe: raw, tempered or processed."""
    regex: Annotated[values.GrammarSource | None, Kind.CONSTRAINT] = None
    """A regular expression that the output must match."""
    json_schema: Annotated[values.JsonSchema | None, Kind.CONSTRAINT] = None
    """A JSON schema that the output must satisfy."""
    grammar: Annotated[values.GrammarSource | None, Kind.CONSTRAINT] = None
    """An EBNF grammar that the output must satisfy."""
    choice: Annotated[values.Choices | None, Kind.CONSTRAINT] = None
    """Strings of which the output must be one."""
    beam_width: Annotated[Integer, Field(ge=1, le=limits.MAX_BEAM_WIDTH), Kind.BEAM] = 1
    """Beam search when above 1."""
    length_penalty: Annotated[Real, Kind.BEAM] = 1.0
    """A beam's score is its summed logprob over its length to this power."""
    extra: Annotated[dict[str, Any] | None, Kind.EXTRA] = None
    """Passed to the engine untouched, for what the contract lacks."""
    cache_salt: Annotated[values.CacheSalt | None, Kind.CACHE] = None
    """Requests share a prefix cache only if their salts are equal."""
    stop_scope: Annotated[values.Scope, Kind.REASONING] = "output"
    """Where stop strings match: the whole output, or only the answer after the reasoning."""
    constraint_scope: Annotated[values.Scope, Kind.REASONING] = "output"
    """What a constraint covers: the whole output, or only the answer after the reasoning."""
    thinking_budget: Annotated[Annotated[Integer, Field(ge=-1)] | None, Kind.REASONING] = None
    """Close the reasoning after this many tokens of it. -1 means off."""
    repetition_detection: Annotated[values.RepetitionDetection | None, Kind.REPETITION] = None
    """End a sequence that repeats itself: max_pattern_size, min_pattern_size and min_count."""
    return_kept_sets: Annotated[Switch, Kind.REPLAY] = False
    """Record the ids that the filters and bans left for each draw."""
    return_routed_experts: Annotated[Switch, Kind.REPLAY] = False
    """Record the experts that each token went through, in a MoE model."""
    routed_experts_start: Annotated[Integer, Field(ge=0), Kind.REPLAY] = 0
    """Leave out the routed experts of this many prompt tokens, which an earlier turn gave."""
    lora: Annotated[values.LoraName | None, Kind.WEIGHTS] = None
    """The name of a loaded LoRA adapter to sample with."""
    priority: Annotated[Integer, Field(ge=-(2**31), lt=2**31), Kind.SCHEDULING] = 0
    """A lower one runs first, on an engine that schedules by priority."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**_given(settings))
        except ValidationError as error:
            raise SettingError(_describe(error)) from None
        self._check_together()

    def given(self) -> dict[str, Any]:
        """The settings that this layer gives. `SamplingParams(**p.given()) == p`."""
        all_values = self.__dict__
        return {name: all_values[name] for name in sorted(self.model_fields_set, key=_PLACE_OF)}

    @property
    def constraint(self) -> str | None:
        """The name of the constraint setting in use."""
        if self.model_fields_set.isdisjoint(CONSTRAINTS):
            return None
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        return self.given().items()

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release lacks the settings that were added since."""
        super().__setstate__(state | {"__dict__": NEUTRAL | state["__dict__"]})

    def _check_together(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise SettingError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}). Lower it."
            )
        given = self.model_fields_set
        constraints = [name for name in CONSTRAINTS if name in given]
        if len(constraints) > 1:
            raise SettingError(f"Give only one of {' and '.join(constraints)}.")
        for name in self.extra or ():
            if SETTING_SPELLINGS.get(name) in FIRST_RELEASE_SETTINGS:
                raise SettingError(f"extra may not restate {name!r}; give it as a setting.")


@cache
def settings_of_kind(*kinds: Kind) -> tuple[str, ...]:
    return tuple(name for name, kind in KINDS.items() if kind in kinds)


SETTINGS = tuple(SamplingParams.model_fields)
_PLACE_OF = {name: place for place, name in enumerate(SETTINGS)}.__getitem__
KINDS = {
    name: next(each for each in field.metadata if isinstance(each, Kind))
    for name, field in SamplingParams.model_fields.items()
}
FILTERS, PENALTIES = settings_of_kind(Kind.FILTER), settings_of_kind(Kind.PENALTY)
CONSTRAINTS = settings_of_kind(Kind.CONSTRAINT)
SAMPLING_VALUES = settings_of_kind(Kind.TEMPERATURE, Kind.FILTER, Kind.PENALTY, Kind.BIAS)
ABOVE_THE_BACKEND = settings_of_kind(Kind.REASONING, Kind.REPETITION)
# New settings go after `extra`. Users' backends may not know them, and their `extra` may hold them.
FIRST_RELEASE_SETTINGS = SETTINGS[: SETTINGS.index("extra") + 1]
SETTING_SPELLINGS = {name: name for name in SETTINGS} | OTHER_SPELLINGS
NEUTRAL = {name: field.default for name, field in SamplingParams.model_fields.items()}

ParamsLike = SamplingParams | Mapping[str, Any] | None


def as_params(params: ParamsLike, /, **settings: Any) -> SamplingParams:
    """One layer from a `SamplingParams` or a mapping, with `settings` replacing its values."""
    if params is None and not settings:
        return _no_settings()
    if isinstance(params, SamplingParams):
        if not settings:
            return params
        params = params.given()
    elif not isinstance(params, Mapping | None):
        raise SettingError(f"params should be a SamplingParams or a dict, not {quote(params)}.")
    return SamplingParams(**_given(params or {}) | _given(settings))


@cache
def _no_settings() -> SamplingParams:
    return SamplingParams()


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for spelling, value in settings.items():
        name = SETTING_SPELLINGS.get(spelling)
        if spelling in _INSTEAD:
            raise SettingError(f"Unknown setting {spelling!r}. Give {_INSTEAD[spelling]}.")
        if name is None:
            raise SettingError(unknown_name("setting", spelling, SETTINGS, OTHER_SPELLINGS))
        if value is None:
            continue
        if name in given and values.plain(given[name]) != values.plain(value):
            raise SettingError(
                f"{spelled[name]} and {spelling} are one setting, but differ. Give one."
            )
        given[name], spelled[name] = value, spelling
    return given


def _describe(error: ValidationError) -> str:
    problems = []
    for each in error.errors(include_url=False)[:3]:
        problem = each["msg"].removeprefix("Value error, ").removeprefix("Input ")
        problem = problem.replace("valid tuple", "list")
        problems.append(f"{each['loc'][0]} {problem} (got {quote(each['input'])}).")
    return " ".join(problems)
