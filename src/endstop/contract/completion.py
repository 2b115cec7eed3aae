"""What generation returns."""

from copy import copy
from dataclasses import InitVar, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal

from endstop.contract.params import SamplingParams
from endstop.contract.values import LogprobsMode

FinishReason = Literal["stop", "length", "abort"]
TopLogprobs = dict[int, float]  # by token id, likeliest first


@dataclass(kw_only=True)
class Completion:
    """One sample. `token_ids` is the record, and `text` is a view of it.

    Logprob fields are `None` unless asked for. `params` holds the resolved settings, which
    `resume` needs; it is not part of the record, so `to_dict` and `==` leave it out. The samples
    of one request share one read-only `prompt_token_ids`.
    """

    text: str
    finish_reason: FinishReason
    stop_reason: str | int | None
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    logprobs_mode: LogprobsMode = "raw"
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    request_index: int = 0
    index: int = 0
    seed: int | None = None
    grammar_complete: bool | None = None
    approximate: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    if TYPE_CHECKING:
        params: SamplingParams | None = None
    else:  # an attribute that is not a field, so that `dataclasses.asdict` gives plain data
        params: InitVar[SamplingParams | None] = None

        def __post_init__(self, params):
            self.params = params

    @property
    def weight_versions(self) -> list[dict[str, Any]]:
        """Which weights made which tokens: `{"version", "start", "end"}`, where that is known."""
        return list(self.extra.get("weight_versions", ()))

    def to_dict(self) -> dict[str, Any]:
        state = self.__getstate__()
        return {each.name: state[each.name] for each in fields(self)}

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy gets a prompt list of its own."""
        return vars(self) | {"prompt_token_ids": copy(self.prompt_token_ids)}


@dataclass(kw_only=True, slots=True)
class Delta:
    """The next part of a sample. A sample's last delta holds its `completion`."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    request_index: int = 0
    index: int = 0
    logprobs_mode: LogprobsMode = "raw"
    approximate: list[str] = field(default_factory=list)  # so far
    completion: Completion | None = None
