"""Legs for an engine that has Endstop's plug-in, which does all the sampling."""

from dataclasses import replace
from typing import Any

import numpy as np

from endstop.backends.outside import plugin_wire as wire
from endstop.backends.outside.bans import Bans
from endstop.backends.outside.dialect import MODE_STAGES, Dialect, Entry, Leg
from endstop.backends.outside.leg_planner import LegPlanner
from endstop.backends.outside.logprob_modes import stages_in_use
from endstop.backends.protocol import Job
from endstop.contract.bad_words import BadWordIds
from endstop.contract.params import NEUTRAL
from endstop.contract.seeds import fresh_seed
from endstop.contract.support import Support
from endstop.grammar.ebnf import names_tokens

_GREEDY = {name: NEUTRAL[name] for name in (*wire.SETTINGS, "bad_words")} | {"temperature": 0.0}


def with_plugin(dialect: Dialect) -> Dialect:
    """The engine's own fields stay, since probes use them and orders send them as neutral."""
    native = {n: Entry(Support.NATIVE, dialect.settings[n].field) for n in _GREEDY}
    dialect = dialect.doubting("extra", "the plug-in does not see the engine's own sampling fields")
    return dialect.changed(
        native,
        has_plugin=True,
        quirks=(),
        untested=dialect.untested - native.keys(),
        logprob_stages=MODE_STAGES,
        picks_logprobs_mode=True,
    )


def planner_for(dialect: Dialect, job: Job, always_stream: bool = False) -> LegPlanner:
    return (PluginPlanner if dialect.has_plugin else LegPlanner)(dialect, job, always_stream)


class PluginPlanner(LegPlanner):
    """Plans a greedy sample, and adds the order to each leg.

    Where the engine cannot be given the grammar, a leg is one token with the client's mask. If the
    mask could change nothing but a banned token, that is done only after one has come.
    """

    def __init__(self, dialect: Dialect, job: Job, always_stream: bool = False) -> None:
        sample = self._wanted = job.sample
        params = sample.params
        # Only the client knows that a stop string within `min_tokens` does not count.
        streamed = job.streamed or bool(params.min_tokens and params.stop)
        greedy = replace(sample, bad_word_ids=BadWordIds()).with_settings(**_GREEDY)
        if sample.forced_token_ids:  # its grammar would fail the request at a token that it bans
            dialect = dialect.without_grammars()
        super().__init__(dialect, replace(job, sample=greedy, streamed=streamed), always_stream)
        self._max_leg_tokens = dialect.max_leg_tokens_for(params)
        self._always_masks = (
            "filters" in stages_in_use(sample)
            or params.return_kept_sets
            or (params.logprobs is not None and params.logprobs_mode != "raw")
        )
        # Engines take a special token's name as text. The contract bans it unless it is named.
        self._special_ids: list[int] = []
        if job.grammar and self._grammar and not names_tokens(job.grammar.ebnf):
            self._special_ids = sorted(job.grammar.vocabulary.special_token_ids - sample.ending_ids)

    def leg(self, bans: Bans, seed: int | None) -> Leg:
        leg, sample, done = super().leg(bans, None), self._wanted, len(bans.output)
        params, has_grammar = sample.params, leg.params.grammar is not None
        settings = {k: v for k in wire.SETTINGS if (v := getattr(params, k)) != NEUTRAL[k]}
        settings["seed"] = fresh_seed() if seed is None else seed
        order = wire.Order(wire.PROTOCOL, settings, done, sorted(sample.stop_set))
        order.bad_word_ids = list(sample.bad_word_ids)
        asked: dict[str, Any] = {"return_kept_sets": True}  # which is where the records come
        is_on_the_client = self._is_constrained and not has_grammar
        if has_grammar:
            order.has_grammar, order.ending_ids = True, sorted(sample.ending_ids)
            order.bad_word_ids += [(t,) for t in self._special_ids if t < bans.vocab_size]
        elif bans.rejected or (is_on_the_client and self._always_masks):
            order.allowed, asked["max_tokens"] = np.packbits(bans.allowed()).tobytes(), 1
        if is_on_the_client or order.allowed:
            settings.pop("min_tokens", None)  # a grammar that allows no more must be free to end
        greedy = leg.params.model_copy(update=asked)
        order.forced = list(sample.forced_token_ids[done : done + (greedy.max_tokens or 0)])
        streamed = leg.streamed and greedy.max_tokens != 1
        return replace(leg, params=greedy, streamed=streamed, order=order.to_text())

    def _hold_to_bans(self, bans: Bans, asked: dict[str, Any], bias: dict[int, float]) -> None:
        """The order's mask does that."""
