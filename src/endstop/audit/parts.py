"""Splits rollouts that share their claims into parts that each have one explanation."""

from dataclasses import dataclass

from endstop.audit.drift import drifted, is_within_noise
from endstop.audit.error_budget import needed_evidence
from endstop.audit.gaps import Explanation, Gaps, Misfit
from endstop.audit.hypotheses import Sampling
from endstop.audit.logprob_fit import MODES, evidence_for, fit_logprobs
from endstop.audit.scores import Scores
from endstop.audit.token_fit import TokenFit

_MOST_SPLITS = 3
_LOOKS_SOUND = 1.5  # times bfloat16's noise; a short rollout is "within noise" at any gap
# Where the logprobs name a distribution, this much evidence from the tokens says whether it was
# sampled from too. Either answer is a finding, so it takes nothing from the error budget.
_TO_TELL_APART = 3.0


@dataclass
class Part:
    """Some rescored tokens, what is claimed of them, and what really happened."""

    scores: Scores
    claimed: Explanation
    logprobs: Explanation  # what the recorded logprobs are
    logprob_evidence: float
    tokens: TokenFit | None = None  # if they can be tested
    sampled: Sampling | None = None  # how they were drawn

    @property
    def truth(self) -> Sampling:
        return self.sampled or self.claimed.sampling

    @property
    def is_in_claimed_mode(self) -> bool:
        """Whether the logprobs are those that the claimed mode gives for how they were drawn."""
        return (self.logprobs.mode, self.logprobs.sampling) == (self.claimed.mode, self.truth)

    def settle(self, tokens: TokenFit, tries: float) -> None:
        """Decide how the tokens were drawn, and then name the logprobs in those terms."""
        self.tokens, self.sampled = tokens, tokens.fit(self._start(tokens), tries)
        gaps, fitted = Gaps(self.scores), self.logprobs
        is_one_change = self.sampled == self.claimed.sampling or fitted.mode == self.claimed.mode
        if fitted.sampling == self.sampled and is_one_change:
            return
        for mode in (self.claimed.mode, fitted.mode, *MODES):
            named = fitted._replace(mode=mode, sampling=self.sampled)
            if not evidence_for(gaps, fitted, named) > needed_evidence():
                self.logprobs = named
                return

    def unsettle(self) -> None:
        """For tokens that turn out not to be draws from this model, and so tell nothing."""
        if not self.logprob_evidence:
            self.logprobs = self.claimed
        self.tokens = self.sampled = None

    def _start(self, tokens: TokenFit) -> Sampling:
        """The settings that the logprobs point to, unless the tokens speak for the claimed ones."""
        claimed, fitted = self.claimed.sampling, self.logprobs
        if fitted[:2] == self.claimed[:2]:
            return claimed
        shown = fitted.simplest().sampling
        options = [shown]
        # Tempered logprobs say nothing of the filters.
        if fitted.mode == "tempered" or (fitted.mode, self.claimed.mode) == ("raw", "tempered"):
            options.insert(0, claimed.with_value("temperature", shown.temperature))
        # Logprobs in another mode are an everyday fault. Those of other settings are not.
        head_start = _TO_TELL_APART if fitted.sampling == claimed else -_TO_TELL_APART
        likelihoods = {each: tokens.log_likelihood(each) - head_start for each in options}
        if len(likelihoods) > 1:  # dropping the filters would be a second fault
            likelihoods[shown] -= _TO_TELL_APART
        likelihoods[claimed] = tokens.log_likelihood(claimed)
        return max(likelihoods, key=likelihoods.__getitem__)


def split_by_logprobs(
    scores: Scores, claimed: Explanation, hints: list[Explanation], splits: int = _MOST_SPLITS
) -> list[Part]:
    """One replica may be at fault, and the others not."""
    fit = fit_logprobs(scores, claimed, hints)
    off = drifted(misfits_by_rollout(scores, fit.explanation))[0]
    if splits and 0 < len(off) < len(scores.rollouts()):
        is_off = scores.of_rollouts(off)
        other = fit_logprobs(scores[is_off], claimed, hints).explanation
        if other != fit.explanation and _explains_any(scores[is_off], other):
            halves = scores[~is_off], scores[is_off]
            return [
                p for each in halves for p in split_by_logprobs(each, claimed, hints, splits - 1)
            ]
    return [Part(scores, claimed, *fit)]


def misfits_by_rollout(scores: Scores, explanation: Explanation) -> dict[int, Misfit]:
    gap, sound, tokens = map(scores.sums, Gaps(scores).misfit_columns(explanation).T)
    return {index: Misfit(gap[index], sound[index], tokens[index]) for index in gap}


def _explains_any(scores: Scores, explanation: Explanation) -> bool:
    misfits = misfits_by_rollout(scores, explanation).values()
    return any(is_within_noise(each) and each.ratio < _LOOKS_SOUND for each in misfits)
