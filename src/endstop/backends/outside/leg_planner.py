"""Plans a sample's legs: what the engine is asked to do, and what the client must watch for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from endstop.backends.outside.bans import Bans
from endstop.backends.outside.dialect import Dialect, Leg
from endstop.backends.outside.logprob_modes import mode_to_ask_for
from endstop.backends.outside.penalties import carry_penalties
from endstop.backends.outside.replay import cuts_tokens
from endstop.backends.protocol import Job
from endstop.contract.layers import is_in_use
from endstop.contract.limits import MAX_LOGIT_BIAS
from endstop.contract.params import CONSTRAINTS, FILTERS, Kind, SamplingParams
from endstop.contract.support import Support, Verdict
from endstop.grammar.ebnf import one_token_of

_MAX_LISTED_IDS = 1024  # vLLM's limit on a bias or an allow-list
FORCING_BIAS = 1000.0  # beyond any logit, and float32 still resolves 1e-4 there
_FIRST_LEG_TOKENS = 16


class LegPlanner:
    """Splits the settings between what the engine does and what the client emulates."""

    def __init__(self, dialect: Dialect, job: Job, always_stream: bool = False) -> None:
        sample, params = job.sample, job.sample.params
        self._dialect, self._sample, self._params = dialect, sample, params
        self._watched, self._strict = job.streamed or always_stream, job.strict
        fresh = not sample.output_token_ids
        self._max_leg_tokens = dialect.max_leg_tokens_for(params)

        self._sends_bad_words = dialect.has("bad_words") and fresh
        self._has_all_stop_ids = len(sample.ending_ids) <= dialect.max_stop_ids
        counts_output = bool(params.presence_penalty or params.frequency_penalty)
        self.keeps_penalty_counts = counts_output and dialect.penalties_forget_the_prompt

        # In open reasoning, a grammar of the answer bans nothing yet.
        self._is_constrained = bool(job.grammar and job.grammar.binds(sample.output_token_ids))
        rest = job.grammar.rest_after(sample.output_token_ids) if job.grammar else None
        may_go_token_by_token = not fresh and self.keeps_penalty_counts and params.presence_penalty
        self._grammar = None
        if rest and (rest.travels or dialect.budgets_grammars) and not may_go_token_by_token:
            can_send = dialect.has("grammar")
            self._grammar = dialect.grammar_text(rest.ebnf, sample.ending_ids) if can_send else None

        needs_min_tokens = bool(sample.stop_set) and not sample.may_stop(sample.output_token_ids)
        under_grammar = self._is_constrained
        self._sends_min_tokens = (
            needs_min_tokens
            and (dialect.bans_stop_set_under_grammar if under_grammar else dialect.bans_stop_set)
            and self._has_all_stop_ids
            and not params.ignore_eos  # engines ban their EOS all the same
        )
        can_bias = dialect.has("logit_bias") and not under_grammar
        self._biases_stop_set = needs_min_tokens and can_bias and not self._sends_min_tokens

        # The settings that are upheld by rejection sampling: a banned token is drawn again.
        self.redrawn: list[str] = []
        if needs_min_tokens and not (self._sends_min_tokens or self._biases_stop_set):
            self.redrawn.append("min_tokens")
        longest_banned_by_bias = 1 if dialect.has("logit_bias") else 0
        if not self._sends_bad_words and any(
            len(word) > longest_banned_by_bias for word in sample.bad_word_ids
        ):
            self.redrawn.append("bad_words")
        if params.constraint and under_grammar and self._grammar is None:
            self.redrawn.append(params.constraint)

    @property
    def sends_grammar(self) -> bool:
        return self._grammar is not None

    def leg(self, bans: Bans, seed: int | None) -> Leg:
        """The leg after `bans.output`. After a rejected token, it is one token long."""
        sample, params, dialect = self._sample, self._params, self._dialect
        done, redraws = len(bans.output), len(bans.rejected)
        first = not done and not redraws
        opens_the_lease = done == len(sample.output_token_ids) and not redraws
        still_banned = params.min_tokens - done
        bias = dict(params.logit_bias or {})
        asked: dict[str, Any] = {
            **dict.fromkeys((*CONSTRAINTS, "prompt_logprobs", "cache_salt")),
            "max_tokens": sample.max_tokens - done,
            "min_tokens": max(0, still_banned) if self._sends_min_tokens else 0,
            "stop_token_ids": tuple(sorted(sample.ending_ids)[: dialect.max_stop_ids]),
            "ignore_eos": params.ignore_eos and not params.constraint,
            "grammar": self._grammar if opens_the_lease else None,
            "bad_words": params.bad_words if self._sends_bad_words else (),
            "seed": seed if params.temperature else None,
        }
        asked["return_kept_sets"] = params.return_kept_sets and cuts_tokens(params)
        if params.return_routed_experts:
            last = len(sample.prompt_token_ids) + done - 1
            asked["routed_experts_start"] = sample.first_expert_row if opens_the_lease else last
        if dialect.picks_logprobs_mode:
            asked["logprobs_mode"] = mode_to_ask_for(dialect, sample)
        if self._is_constrained and asked["grammar"] is None:
            asked["min_tokens"] = 0  # a grammar that allows no more must be free to end

        if not self._sends_bad_words:
            _ban(bias, [word[0] for word in sample.bad_word_ids if len(word) == 1])
        if self._biases_stop_set and still_banned > 0:
            _ban(bias, list(sample.stop_set))
            asked["max_tokens"] = min(asked["max_tokens"], still_banned)
        allowed = self._hold_to_bans(bans, asked, bias) if redraws else None
        verdicts: tuple[Verdict, ...] = ()
        if done and self.keeps_penalty_counts:
            verdicts = carry_penalties(sample, bans.output, asked, bias, dialect, self._strict)
        if redraws and params.constraint and not self._is_constrained:
            verdicts += tuple(redraw_verdicts(dialect, params, params.constraint))

        watched = self._watched or self._may_overrun(first, asked)
        most = self._max_leg_tokens
        if most and (watched or asked["seed"] is not None) and not asked["grammar"]:
            # Seeded legs are always cut alike, so that a seed replays streamed or not.
            length = min(most, max(_FIRST_LEG_TOKENS, done))
            asked["max_tokens"] = min(asked["max_tokens"], length)
        asked["min_tokens"] = min(asked["min_tokens"], asked["max_tokens"])
        asked |= {"stop": () if watched else params.stop, "logit_bias": bias or None}
        streamed = watched and not most and asked["max_tokens"] > 1
        model_input = sample.model_input
        if done:
            model_input = replace(model_input, token_ids=model_input.token_ids + bans.output)
        settings = params.model_copy(update=asked)
        return Leg(model_input, settings, streamed, allowed, verdicts, done, sample.session)

    def _may_overrun(self, first: bool, asked: dict[str, Any]) -> bool:
        """Whether the engine, left alone, could run on past an end or a banned token."""
        params, dialect = self._params, self._dialect
        stops_are_off = asked["ignore_eos"] and dialect.ignore_eos_drops_stops
        has_ids = dialect.has("stop_token_ids") and self._has_all_stop_ids
        misses_ids = bool(asked["stop_token_ids"]) and (stops_are_off or not has_ids)
        if not dialect.has("stop_token_ids") and not params.stop_token_ids:
            misses_ids = False  # the engine stops at the checkpoint's EOS by itself
        can_match = first and len(params.stop) <= dialect.max_stop_strings and not params.min_tokens
        misses_strings = bool(params.stop) and not can_match
        unconstrained = bool(params.constraint) and not asked["grammar"]
        return misses_ids or misses_strings or unconstrained or "bad_words" in self.redrawn

    def _hold_to_bans(
        self, bans: Bans, asked: dict[str, Any], bias: dict[int, float]
    ) -> list[int] | None:
        """Make the leg one token that is not banned. Returns the allow-list, if one is sent."""
        asked["max_tokens"] = 1
        mask, by = bans.allowed(), self._dialect.allows_by
        allowed, banned = np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist()
        may_end = any(mask[token] for token in self._sample.ending_ids)
        if len(allowed) <= min(len(banned), _MAX_LISTED_IDS):
            if by == "list":
                return list(allowed)
            if by == "bias":
                bias |= {token: bias.get(token, 0) + FORCING_BIAS for token in allowed}
            elif by == "grammar":
                asked["grammar"] = one_token_of(allowed, or_nothing=may_end)
            return None
        # With too many on both sides, ban what has come so far. The next draw is checked too.
        banned = banned if len(banned) <= _MAX_LISTED_IDS else bans.rejected
        if self._dialect.has("logit_bias"):
            _ban(bias, banned)
        elif by == "grammar":
            asked["grammar"] = one_token_of(banned, or_nothing=may_end, exclude=True)
        return None


def redraw_verdicts(dialect: Dialect, params: SamplingParams, setting: str) -> Iterator[Verdict]:
    """Where rejection sampling does not give the contract's distribution."""
    if params.temperature and dialect.allows_by == "nothing":
        reason = "it cannot ban tokens, so the next best replaces one that keeps coming"
        yield Verdict(setting, Support.APPROXIMATE, reason, "use greedy, or another backend")
    elif params.temperature and is_in_use(params, Kind.FILTER):
        reason = "the ban is applied after its filters, not before"
        yield Verdict(setting, Support.APPROXIMATE, reason, f"turn off {', '.join(FILTERS)}")


def _ban(bias: dict[int, float], token_ids: Sequence[int]) -> None:
    bias |= dict.fromkeys(token_ids, -MAX_LOGIT_BIAS)
