"""`SamplingParams`: one layer of settings."""

from collections.abc import Iterable, Mapping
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
}
CONSTRAINTS = ("regex", "json_schema", "grammar", "choice")
# What users of other libraries type, and no near miss would mend.
_INSTEAD = {
    "do_sample": "greedy, or leave it out to sample",
    "num_beams": "beam_width",
    "num_return_sequences": "n",
    "eos_token_id": "stop_token_ids",
    "sampling_params": "the settings themselves, or params",
    "guided_json": "json_schema",
    **dict.fromkeys(("tools", "chat_template_kwargs"), "it with chat messages, as on a Request"),
}


class SamplingParams(BaseModel):
    """One layer of settings. `None` means not given, and a setting not given reads as its default.

    The meaning of each setting is in docs/contract.md.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    max_tokens: Annotated[Integer, Field(ge=1)] | None = None
    """The most tokens to generate. Without it, the room left in the context."""
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    """Nothing stops a sequence within this many tokens."""
    temperature: Annotated[Real, Field(ge=0)] = 1.0
    """Divides the logits. 0 is greedy."""
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    """Keep this many of the likeliest tokens. -1 and 0 mean off."""
    top_p: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """Keep the fewest likeliest tokens whose mass reaches this."""
    min_p: Annotated[Real, Field(ge=0, le=1)] = 0.0
    """Drop tokens less likely than this share of the likeliest."""
    greedy: Switch = False
    """Temperature 0 and no filters."""
    repetition_penalty: Annotated[Real, Field(gt=0)] = 1.0
    """Scales down the logits of tokens in the prompt or the output."""
    presence_penalty: Real = 0.0
    """Subtracted from the logits of tokens in the output."""
    frequency_penalty: Real = 0.0
    """Subtracted from a token's logit for each time it is in the output."""
    logit_bias: values.LogitBias | None = None
    """Added to the logits, by token id."""
    bad_words: values.BadWords = ()
    """Words whose last token is banned after the ones before it."""
    n: Annotated[Integer, Field(ge=1, le=limits.MAX_SAMPLES)] = 1
    """Samples for each prompt."""
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    """Makes sampling repeatable."""
    stop: values.StopStrings = ()
    """Text that ends a sequence."""
    stop_token_ids: values.StopTokenIds = ()
    """Token ids that end a sequence, beside the checkpoint's EOS ids."""
    ignore_eos: Switch = False
    """Do not stop at the checkpoint's EOS ids."""
    include_stop_str_in_output: Switch = False
    """Show the stop string or stop token in the text."""
    skip_special_tokens: Switch = True
    """Leave special tokens out of the text."""
    logprobs: values.LogprobCount | None = None
    """0 gives each sampled token's logprob; k adds the top k."""
    prompt_logprobs: values.LogprobCount | None = None
    """The same for the prompt's tokens after the first, always raw."""
    logprobs_mode: values.Mode = "raw"
    """The distribution that logprobs describe: raw, tempered or processed."""
    regex: values.GrammarSource | None = None
    """A regular expression that the output must match."""
    json_schema: values.JsonSchema | None = None
    """A JSON schema that the output must satisfy."""
    grammar: values.GrammarSource | None = None
    """An EBNF grammar that the output must satisfy."""
    choice: values.Choices | None = None
    """Strings of which the output must be one."""
    beam_width: Annotated[Integer, Field(ge=1, le=limits.MAX_BEAM_WIDTH)] = 1
    """Beam search when above 1."""
    length_penalty: Real = 1.0
    """A beam's score is its summed logprob over its length to this power."""
    extra: dict[str, Any] | None = None
    """Passed to the engine untouched, for what the contract lacks."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**_given(settings))
        except ValidationError as error:
            raise SettingError(_describe(error)) from None
        self._check_together()

    def given(self) -> dict[str, Any]:
        """The settings that this layer gives. `SamplingParams(**p.given()) == p`."""
        names = self.model_fields_set
        return {name: value for name, value in self.__dict__.items() if name in names}

    @property
    def constraint(self) -> str | None:
        """The name of the constraint setting in use."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        return self.given().items()

    def _check_together(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise SettingError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})."
            )
        constraints = [name for name in CONSTRAINTS if name in self.model_fields_set]
        if len(constraints) > 1:
            raise SettingError(f"Give only one of {' and '.join(constraints)}.")
        for name in self.extra or ():
            if name in SETTING_SPELLINGS:
                raise SettingError(f"extra may not restate {name!r}; give it as a setting.")


SETTINGS = tuple(SamplingParams.model_fields)
SETTING_SPELLINGS = {name: name for name in SETTINGS} | OTHER_SPELLINGS
NEUTRAL = {name: field.default for name, field in SamplingParams.model_fields.items()}

ParamsLike = SamplingParams | Mapping[str, Any] | None


def as_params(params: ParamsLike, /, **settings: Any) -> SamplingParams:
    """One layer from a `SamplingParams` or a mapping, with `settings` replacing its values."""
    if isinstance(params, SamplingParams):
        if not settings:
            return params
        params = params.given()
    elif not isinstance(params, Mapping | None):
        raise SettingError(f"params should be a SamplingParams or a dict, not {quote(params)}.")
    return SamplingParams(**_given(params or {}) | _given(settings))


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
            raise SettingError(f"{spelled[name]} and {spelling} are one setting, but differ.")
        given[name], spelled[name] = value, spelling
    return given


def _describe(error: ValidationError) -> str:
    problems = []
    for each in error.errors(include_url=False)[:3]:
        problem = each["msg"].removeprefix("Value error, ").removeprefix("Input ")
        problem = problem.replace("valid tuple", "list")
        problems.append(f"{each['loc'][0]} {problem} (got {quote(each['input'])}).")
    return " ".join(problems)
