"""The evidence of the recorded logprobs: which distribution are they of, and at which position?"""

import math
from collections.abc import Iterable
from typing import NamedTuple, get_args

import torch

from endstop.audit.drift import is_within_noise
from endstop.audit.error_budget import needed_evidence
from endstop.audit.gaps import ANOTHER_MODEL, Explanation, Gaps
from endstop.audit.hypotheses import Sampling, best_sampling, prior_cost
from endstop.audit.scores import NEXT, PREVIOUS, SAMPLED, Scores
from endstop.contract.values import LogprobsMode

MODES: tuple[LogprobsMode, ...] = get_args(LogprobsMode)
# The list may have moved, or each token may have been looked up in its neighbour's logits.
_SHIFTS = ((1, SAMPLED), (-1, SAMPLED), (1, NEXT), (-1, PREVIOUS))
_TOKENS_TO_SEARCH = 600
_NO_GAP = 0.2  # in units of noise; gaps below it are all as good
_WEIGHT = 0.5  # of one token's evidence, since a rollout's gaps are not independent
# By what factor an explanation must narrow the gaps, if it leaves only noise and if it leaves more.
_TO_NOISE, _PART_OF_THE_WAY = 1.15, 2.0


class LogprobFit(NamedTuple):
    """The best explanation, and the evidence for it over the claimed one."""

    explanation: Explanation
    evidence: float = 0.0


def fit_logprobs(scores: Scores, claimed: Explanation, hints: Iterable[Explanation]) -> LogprobFit:
    """`hints` explain other rollouts of the file, so their modes need less evidence here."""
    gaps = Gaps(scores)
    if not gaps.plain(claimed).nanmean() > _NO_GAP / 4:
        return LogprobFit(claimed)
    few = Gaps(scores[torch.arange(0, len(scores), math.ceil(len(scores) / _TOKENS_TO_SEARCH))])
    best, aligned = _search(few, claimed), _aligned(few, claimed)
    if aligned.is_shifted and evidence_for(few, shifted := _search(few, aligned), best) > 0:
        best = shifted
    # One real change must not carry another, chance one along.
    for name in best.sampling.changes_from(claimed.sampling):
        undone = best._replace(
            sampling=best.sampling.with_value(name, getattr(claimed.sampling, name))
        )
        if _likelihood(gaps, best) - _likelihood(gaps, undone) < needed_evidence():
            best = undone
    evidence = evidence_for(gaps, best, claimed)
    cost = prior_cost(best.sampling, claimed.sampling)
    if evidence - cost > needed_evidence(len(MODES) * (1 + len(_SHIFTS))):
        return LogprobFit(best, evidence)
    for hint in hints:
        best = hint._replace(sampling=claimed.sampling)
        if (evidence := evidence_for(gaps, best, claimed)) > 0:
            return LogprobFit(best, evidence)
    return LogprobFit(claimed)


def evidence_for(gaps: Gaps, explanation: Explanation, other: Explanation) -> float:
    """How much better it fits than `other`, past what other weights or rounding can account for."""
    misfit = gaps.misfit(explanation)
    is_whole = is_within_noise(misfit)
    if not is_whole and gaps.mean_difference(explanation) > ANOTHER_MODEL:
        return -math.inf  # among so many settings, some are less wrong even for another model
    factor = _TO_NOISE if is_whole else _PART_OF_THE_WAY
    allowance = _WEIGHT * misfit.tokens * math.log(factor)
    return _likelihood(gaps, explanation) - _likelihood(gaps, other) - allowance


def _likelihood(gaps: Gaps, explanation: Explanation) -> float:
    """By the gaps' geometric mean, which needs no scale and shrugs off outliers."""
    mean = float((gaps.plain(explanation) + _NO_GAP).log().nanmean())
    return -math.inf if math.isnan(mean) else -_WEIGHT * len(gaps.scores) * mean


def _aligned(gaps: Gaps, claimed: Explanation) -> Explanation:
    """The claimed explanation, at the shift that fits best in any mode."""

    def fit(shift: tuple[int, int]) -> float:
        own = (Explanation(mode, claimed.sampling, *shift) for mode in MODES)
        bonus = 0 if shift[0] else _WEIGHT * len(gaps.scores) * math.log(_TO_NOISE)
        return bonus + max(_likelihood(gaps, each) for each in own)

    return Explanation(claimed.mode, claimed.sampling, *max([(0, SAMPLED), *_SHIFTS], key=fit))


def _search(gaps: Gaps, start: Explanation) -> Explanation:
    claimed = start.sampling

    def in_mode(mode: LogprobsMode) -> Explanation:
        def likelihood(sampling: Sampling) -> float:
            return _likelihood(gaps, start._replace(mode=mode, sampling=sampling))

        if mode == "raw":
            return start._replace(mode=mode)
        if mode == "tempered":
            fitted = best_sampling(likelihood, claimed, ["temperature"], is_precise=True)
        else:
            starts = [claimed.unfiltered, Sampling(), claimed.with_value("top_k", 1)]
            fitted = best_sampling(likelihood, claimed, starts=starts, is_precise=True)
        return start._replace(mode=mode, sampling=fitted)

    def posterior(each: Explanation) -> float:
        return (
            _likelihood(gaps, each) - prior_cost(each.sampling, claimed) - (each.mode != start.mode)
        )

    return max(map(in_mode, MODES), key=posterior)
