"""The evidence of the tokens themselves: under which temperature and filters are they likely?

It needs no logprobs. A temperature shows in how often the likelier tokens come, and a filter in a
tail that never does.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from endstop.audit import replay
from endstop.audit.error_budget import needed_evidence
from endstop.audit.gaps import EDGE_SLACK
from endstop.audit.hypotheses import GREEDY, Sampling, best_sampling, prior_cost
from endstop.audit.scores import SAMPLED, Scores

# The weight of a token that is outside a filter by less than rounding, and by more.
_AT_THE_EDGE, _OUTSIDE = 0.1, 0.01
_LEAST_LOGPROB = -25.0  # so that one corrupt id cannot decide
_REPLAY_FAILS = 0.01
_SURELY_OUR_NOISE, _SURELY_OTHER_NOISE = 14.0, -5.0  # nats, over all rollouts and in one
_STRAYS_OF_GREEDY = 0.005
_THREE_DEVIATIONS = 4.5  # nats
_RANKS = (1, 2, 5, 10, 20, 50, 200)


class TokenFit:
    """Tests the tokens of rollouts that share their claims.

    `noise_ratio` is how many times bfloat16's noise the sampler's logits were seen to be off.
    """

    def __init__(self, scores: Scores, noise_ratio: float = 1.0) -> None:
        self.scores, self._logits = scores, scores.exact
        self._depths = scores.exact.token_depths[:, SAMPLED]
        self._noise = scores.noise * max(noise_ratio, 1.0)
        self._slack = EDGE_SLACK * self._noise
        self.is_replayed = ~scores.gumbel.isnan()
        self._replays = bool(self.is_replayed.any())

    def fit(self, start: Sampling, tries: float) -> Sampling:
        """`start`, unless the tokens refute it."""
        best = best_sampling(self.log_likelihood, start, starts=[GREEDY, start.unfiltered])
        if self.evidence(best, start) - prior_cost(best, start) < needed_evidence(tries):
            return start
        # One real change must not carry another, chance one along.
        for name in best.changes_from(start):
            undone = best.with_value(name, getattr(start, name))
            if undone != start and self.log_likelihood(best) - self.log_likelihood(
                undone
            ) < needed_evidence(tries):
                best = undone
        is_greedy = self.outside(GREEDY).float().mean() <= _STRAYS_OF_GREEDY
        return GREEDY if is_greedy and start.temperature else best

    def evidence(self, sampling: Sampling, claimed: Sampling) -> float:
        """The log likelihood ratio, with each doubt about rounding decided for the claim."""
        return self.log_likelihood(sampling) - self.log_likelihood(claimed, is_lenient=True)

    def log_likelihood(self, sampling: Sampling, is_lenient: bool = False) -> float:
        logits, temperature = self._logits, sampling.temperature or 1.0
        total, weights = logits.mass(temperature), torch.ones_like(self._depths)
        if (cut := logits.cut(sampling)) is not None:
            loose = self._loose_cut(sampling)
            kept, near = logits.mass(temperature, cut), logits.mass(temperature, loose)
            # However much mass a filter drops, strays stay rare beside the tokens that it keeps.
            edge = _AT_THE_EDGE * kept / kept.maximum(near - kept)
            outside = _OUTSIDE * kept / kept.maximum(total - near)
            if not is_lenient:
                weights = torch.where(self._depths > cut, edge, weights)
                kept = kept + edge * (near - kept) + outside * (total - near)
            weights, total = torch.where(self._depths > loose, outside, weights), kept
        logprobs = (weights / total).log() - self._depths / temperature
        if self._replays and sampling.temperature:
            rivals_cut = logits.cut(sampling, -self._slack) if is_lenient else cut
            wins = weights * (self._lead(sampling, rivals_cut) / self._noise).sigmoid()
            replayed = wins.lerp(logprobs.exp(), _REPLAY_FAILS).log()
            logprobs = torch.where(self.is_replayed, replayed, logprobs)
        return float(logprobs.clamp(min=_LEAST_LOGPROB).sum())

    def temperature_range(self, sampling: Sampling) -> tuple[float, float]:
        """The temperatures around its own that the tokens leave open."""
        least, ends = self.log_likelihood(sampling) - _THREE_DEVIATIONS, []
        for step in (1 / 1.01, 1.01):
            steps = (sampling.temperature * step**count for count in range(1, 70))
            for temperature in steps:
                if self.log_likelihood(sampling.with_value("temperature", temperature)) < least:
                    break
            ends.append(temperature)
        return ends[0], ends[1]

    def outside(self, sampling: Sampling) -> Tensor:
        """Which tokens its filters drop, even with rounding in their favour."""
        return self._depths > self._loose_cut(sampling)

    def expected_outside(self, filtered: Sampling, claimed: Sampling) -> float:
        """How many tokens `outside(filtered)` would have if they were sampled as claimed."""
        return float((1 - self._share_within(self._loose_cut(filtered), claimed)).sum())

    def replay_misses(self, sampling: Sampling) -> Tensor:
        """Which replayed tokens its draw does not give, but for near-ties."""
        lead = self._lead(sampling, self._logits.cut(sampling, -self._slack))
        return self.is_replayed & ((lead < -self._slack) | self.outside(sampling))

    def ranks(self, *samplings: Sampling) -> dict[str, list[float]]:
        """For each range of ranks, the tokens in it and the count that each sampling expects."""
        table, before, first = {}, torch.zeros(1 + len(samplings)), 1
        for last in (*_RANKS, None):
            depth = self._logits.depth_of_rank(last) if last else self._depths + math.inf
            shares = [self._depths <= depth, *(self._share_within(depth, s) for s in samplings)]
            counts = torch.stack([each.float().sum() for each in shares])
            name = f"{first}+" if last is None else f"{first}-{last}" if first < last else str(last)
            table[name], before, first = (counts - before).tolist(), counts, (last or 0) + 1
        return table

    def _share_within(self, depth: Tensor, sampling: Sampling) -> Tensor:
        mass, temperature = self._logits.mass, sampling.temperature or 1.0
        return (mass(temperature, depth) / mass(temperature, self._logits.cut(sampling))).clamp(
            0, 1
        )

    def _loose_cut(self, sampling: Sampling) -> Tensor:
        cut = self._logits.cut(sampling, self._slack)
        return torch.full_like(self._depths, math.inf) if cut is None else cut

    def _lead(self, sampling: Sampling, cut: Tensor | None) -> Tensor:
        scores = self.scores
        return replay.lead(self._depths, scores.gumbel, scores.rivals, sampling.temperature, cut)


def with_only_our_noise(scores: Scores, claims: Iterable[tuple[Sampling, list[int]]]) -> Scores:
    """Another engine's seed selects other noise, and only the data can tell which it was.

    `claims` has the rollouts for which each sampling is claimed.
    """
    if scores.gumbel.isnan().all():
        return scores
    sums: dict[int, float] = {}
    for sampling, indexes in claims:
        own = scores[scores.of_rollouts(indexes)]
        logprobs = own.exact.logprobs("processed", sampling)
        sums |= own.sums(replay.evidence_of_our_noise(own.gumbel, logprobs).nan_to_num(0))
    either = torch.tensor(list(sums.values())).logaddexp(torch.tensor(0.0)) - math.log(2)
    is_any_ours = either.sum() > _SURELY_OUR_NOISE
    ours = [index for index, each in sums.items() if is_any_ours and each > _SURELY_OTHER_NOISE]
    return replace(scores, gumbel=scores.gumbel.masked_fill(~scores.of_rollouts(ours), math.nan))
