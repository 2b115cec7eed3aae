"""A dialect states, as data, how one engine spells each setting and how far it honours it."""

import hashlib
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from endstop.contract.model_input import ModelInput
from endstop.contract.params import CONSTRAINTS, SETTINGS, Kind, SamplingParams, settings_of_kind
from endstop.contract.seeds import fresh_seed
from endstop.contract.support import Support, Verdict, unsupported

# The steps from the model's logits to the draw. A logprob mode is the set of those it reflects.
Stages = frozenset[Literal["edits", "temperature", "filters"]]
MODE_STAGES: dict[str, Stages] = {
    "raw": frozenset(),
    "tempered": frozenset({"edits", "temperature"}),
    "processed": frozenset({"edits", "temperature", "filters"}),
}
RAW_AFTER_EDITS: Stages = frozenset({"edits"})
_REPLAY_LEG_TOKENS = 256


@dataclass(frozen=True)
class Entry:
    """How an engine treats one setting."""

    support: Support
    field: str | None = None  # the engine's name for the setting, if it is ever sent
    note: str = ""
    way_out: str = ""
    low: float = -math.inf  # the engine refuses values outside `low` to `high`
    high: float = math.inf


def native(field: str, low: float = -math.inf, high: float = math.inf) -> Entry:
    return Entry(Support.NATIVE, field, low=low, high=high)


def same_names(*settings: str) -> dict[str, Entry]:
    """For settings that are native, and that the engine spells as we do."""
    return {name: native(name) for name in settings}


def emulated(how: str, field: str | None = None) -> Entry:
    return Entry(Support.EMULATED, field, how)


def approximate(field: str | None, why: str, way_out: str = "leave it out") -> Entry:
    return Entry(Support.APPROXIMATE, field, why, way_out)


def refused(why: str, way_out: str = "leave it out, or use another backend") -> Entry:
    return Entry(Support.REFUSED, None, why, way_out)


def constraints(entry: Entry) -> dict[str, Entry]:
    """Every constraint is sent as EBNF, so that the client alone gives its meaning."""
    return dict.fromkeys(CONSTRAINTS, emulated("compiled to EBNF")) | {"grammar": entry}


NO_MASKS = refused("it gives no sampling masks here", "start it with Endstop's plug-in")
NO_LORA_BEHIND_A_ROUTER = refused(
    "a router cannot load one on all of its workers", "give the workers' own addresses, as a list"
)
ROUTED_EXPERTS = {
    "return_routed_experts": emulated("in short requests, since the rows come only at one's end"),
    "routed_experts_start": Entry(Support.NATIVE),
}
CHECKED_ON_THE_CLIENT = emulated("checked on the client, and a banned token is drawn again")
ON_THE_CLIENT = {
    "greedy": emulated("spelled as the engine's greedy"),
    "n": emulated("one request for each sample, with hashed seeds"),
    **dict.fromkeys(settings_of_kind(Kind.DISPLAY), emulated("the text is made from the ids")),
    "stop": emulated("matched on the ids' bytes, then the request is aborted"),
    "bad_words": emulated("banned by bias, or drawn again when one comes"),
    "beam_width": refused("its beam search is not the contract's", "use the local backend"),
    "length_penalty": emulated("it has no effect without beams"),
    "stop_scope": emulated("so no stop string is sent, and the client alone matches them"),
    "constraint_scope": emulated("the grammar is sent in a new request once the reasoning closes"),
    "thinking_budget": emulated("the client inserts the closer, and asks again"),
    "repetition_detection": emulated("found on the client, then the request is aborted"),
    "extra": Entry(Support.NATIVE),
    "logprobs_mode": Entry(Support.NATIVE),
}


@dataclass(frozen=True)
class Quirk:
    """A difference from the contract that only some values or combinations cause."""

    setting: str
    support: Support
    applies: Callable[[SamplingParams], object]
    reason: str
    way_out: str


@dataclass(frozen=True, slots=True)
class Leg:
    """One request to an engine. A sample takes one leg, or several where something is emulated."""

    model_input: ModelInput
    params: SamplingParams  # just what the engine itself is to do
    streamed: bool = False
    allowed_token_ids: list[int] | None = None
    verdicts: tuple[Verdict, ...] = ()  # on what this leg cannot emulate exactly
    resumed: int = 0  # how many of the prompt's last tokens are the sample's own output
    session: str | None = None
    order: str | None = None  # for Endstop's plug-in

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.model_input.token_ids

    def salt_field(self) -> dict[str, str]:
        """`cache_salt`, if there is one. One that vLLM would refuse is sent as its hash."""
        salt = self.model_input.cache_salt
        if salt and not re.fullmatch(r"[^@/\\\0]{1,128}", salt):
            salt = hashlib.sha256(salt.encode()).hexdigest()
        return {"cache_salt": salt} if salt else {}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One engine's settings and limits. A setting that it does not list is unsupported."""

    settings: Mapping[str, Entry]
    quirks: tuple[Quirk, ...] = ()
    # Settings that this version or route may drop. Each is probed at its first use.
    untested: frozenset[str] = frozenset()
    has_plugin: bool = False
    lora_features: frozenset[str] = frozenset()  # those of `Lora.features` that it honours
    priority_sign: int = 0  # SGLang's: -1 where the highest runs first, and 0 where it is off
    top_k_off: int
    greedy: Mapping[str, Any] = field(default_factory=dict)  # beside temperature 0
    seed_modulus: int = 2**63
    needs_seed: bool = False  # whether unseeded requests may share their noise
    prefills_each_request: bool = False  # even those with one prompt, if they arrive together

    max_stop_strings: int = 0  # above 0 only if the engine's matching misses no stop
    max_stop_ids: int = 1024
    max_bias_ids: int | None = None
    ignore_eos_drops_stops: bool = False
    # Whether `min_tokens` bans the whole stop set, and whether it is safe beside a grammar.
    bans_stop_set: bool = False
    bans_stop_set_under_grammar: bool = False
    penalties_forget_the_prompt: bool = True

    # From our EBNF and the stop set to the engine's grammar. `None` leaves it to the client.
    grammar_text: Callable[[str, frozenset[int]], str | None] = lambda ebnf, ending_ids: ebnf
    budgets_grammars: bool = False  # whether even a costly one leaves its other requests running
    # How one token is held to a list of ids.
    allows_by: Literal["list", "bias", "grammar", "nothing"] = "nothing"
    # Set where a stream lacks ids or cannot be aborted: short legs stand in for it.
    max_leg_tokens: int | None = None
    streams_repeat: bool = False  # whether each event of a stream holds all the earlier ones

    # The modes that the engine may be in. With several, a probe finds out which.
    logprob_stages: Mapping[str, Stages]
    picks_logprobs_mode: bool = False  # whether each request may choose among them
    grammar_masks_raw_logprobs: bool = False
    greedy_is_a_filter: bool = False  # whether processed logprobs of greedy tokens are 0

    def __post_init__(self) -> None:
        unlisted = (unsupported(name) for name in SETTINGS if name not in self.settings)
        defaults = {v.setting: Entry(v.support, None, v.reason, v.way_out) for v in unlisted}
        object.__setattr__(self, "settings", {**self.settings, **defaults})

    def has(self, setting: str) -> bool:
        return self.settings[setting].field is not None

    def max_leg_tokens_for(self, params: SamplingParams) -> int | None:
        """Routed experts come only at a request's end, and kept sets are too large to repeat."""
        replays = params.return_routed_experts or (params.return_kept_sets and self.streams_repeat)
        return self.max_leg_tokens or (_REPLAY_LEG_TOKENS if replays else None)

    def changed(self, settings: Mapping[str, Entry] = {}, **fields: Any) -> Self:
        """The dialect of another version or path."""
        return replace(self, settings={**self.settings, **settings}, **fields)

    def doubting(self, setting: str, why: str, way_out: str = "leave it out") -> Self:
        """With a setting that is still sent, but approximate."""
        entry = replace(self.settings[setting], support=Support.APPROXIMATE)
        return self.changed({setting: replace(entry, note=why, way_out=way_out)})

    def without_grammars(self) -> Self:
        """With every constraint upheld by the client."""
        allows_by = "nothing" if self.allows_by == "grammar" else self.allows_by
        return self.changed({"grammar": CHECKED_ON_THE_CLIENT}, allows_by=allows_by)

    def independent(self, leg: Leg) -> Leg:
        """The leg, with a fresh seed if it has none and would otherwise share its noise."""
        if not (self.needs_seed and leg.params.temperature and leg.params.seed is None):
            return leg
        return replace(leg, params=leg.params.model_copy(update={"seed": fresh_seed()}))

    def spell(self, params: SamplingParams) -> dict[str, Any]:
        """The engine's fields. Neutral values are sent too, or the engine would use its own."""
        values = params.__dict__ | {"top_k": params.top_k or self.top_k_off}
        if params.seed is not None:
            values["seed"] = params.seed % self.seed_modulus
        spelled = {
            spelling: list(value) if isinstance(value, tuple) else value
            for name, spelling in self._spellings.items()
            if (value := values[name]) is not None and (value or value not in ((), {}))
        }
        return spelled | dict(self.greedy) if params.temperature == 0 else spelled

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Of the settings that are ever sent."""
        return {name: entry.field for name, entry in self.settings.items() if entry.field}
