"""How far recorded logprobs are from rescored ones, in units of bfloat16's noise.

Gaps are measured in log odds. An error in the logits moves those by about as much for a likely
token as for a rare one, where it hardly moves a likely token's logprob.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from endstop.audit.hypotheses import Sampling
from endstop.audit.scores import SAMPLED, Scores
from endstop.contract.values import LogprobsMode

EDGE_SLACK = 4.0  # in units of noise: how far rounding may move a filter's edge
ANOTHER_MODEL = 0.3  # in nats: logprobs that are further off on average are not of this model
_CERTAIN = 0.01  # log odds level off within this of probability 1, where digits run out
_LOWEST_LOGPROB = -200.0  # engines write -inf or -9999 for a token that has no mass
_GAP_AT_AN_EDGE = 3.0
_LARGEST_GAP = 8.0  # so that a few outliers cannot make a row's mean
_LEAST_SOUND_GAP = 0.5


class Explanation(NamedTuple):
    """What the recorded logprobs may be."""

    mode: LogprobsMode
    sampling: Sampling
    shift: int = 0  # the logprob that a position's logits gave is recorded so many places later
    token: int = SAMPLED  # whose logprob they gave

    @property
    def is_shifted(self) -> bool:
        return bool(self.shift)

    @property
    def temperature(self) -> float:
        return 1.0 if self.mode == "raw" else self.sampling.temperature or 1.0

    def simplest(self) -> "Explanation":
        """The same, less the settings that its mode does not show."""
        if self.mode == "raw" or not self.sampling.temperature:
            return self._replace(sampling=Sampling())
        return self._replace(sampling=self.sampling.unfiltered) if self.mode == "tempered" else self


class Misfit(NamedTuple):
    """Sums over some tokens. `sound` is the gap of the bfloat16 pass, which shows what to allow."""

    gap: float = 0.0
    sound: float = 0.0
    tokens: float = 0.0  # a token that was certain tells nothing, and does not count

    @property
    def ratio(self) -> float:
        return self.gap / max(self.sound, _LEAST_SOUND_GAP * self.tokens, 1e-9)


def total(misfits: list[Misfit]) -> Misfit:
    return Misfit(*map(sum, zip(*misfits, strict=True)))


class Gaps:
    """Compares the recorded logprobs of some tokens with those of any explanation."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores

    def recorded(self, explanation: Explanation) -> Tensor:
        return self.scores.recorded[:, 1 + explanation.shift].clamp(_LOWEST_LOGPROB, 0)

    def predicted(self, explanation: Explanation, slack: Tensor | None = None) -> Tensor:
        mode, sampling, _, token = explanation
        return self.scores.exact.logprobs(mode, sampling, token, slack).clamp(min=_LOWEST_LOGPROB)

    def plain(self, explanation: Explanation) -> Tensor:
        """Each token's gap, or NaN if it has no logprob."""
        return self._gap(self.recorded(explanation), self.predicted(explanation), self._last_digit)

    def lenient(self, explanation: Explanation) -> Tensor:
        """The same in logits, and small wherever rounding at a filter's edge accounts for it."""
        return self._lenient(self.recorded(explanation), explanation, self._last_digit)

    def weights(self, explanation: Explanation) -> Tensor:
        """From 0 for a token that is certain or has no logprob, up to 1."""
        doubt = -self.recorded(explanation).minimum(self.predicted(explanation)).expm1()
        return (doubt / (doubt + _CERTAIN)).nan_to_num(0)

    def misfit_columns(self, explanation: Explanation) -> Tensor:
        """The fields of `Misfit` for each token: [tokens, 3]."""
        mode, sampling, _, token = explanation
        rounded = self.scores.rounded.logprobs(mode, sampling, token).clamp(min=_LOWEST_LOGPROB)
        gaps = self.lenient(explanation)
        sound = self._lenient(rounded, explanation, 0.0).masked_fill(gaps.isnan(), 0)
        capped = [each.nan_to_num(0).clamp(max=_LARGEST_GAP) for each in (gaps, sound)]
        return torch.stack([*capped, self.weights(explanation)], 1)

    def misfit(self, explanation: Explanation) -> Misfit:
        return Misfit(*self.misfit_columns(explanation).sum(0).tolist())

    def mean_difference(self, explanation: Explanation) -> float:
        """In nats, as trainers report it."""
        return float((self.recorded(explanation) - self.predicted(explanation)).abs().nanmean())

    def _lenient(self, given: Tensor, explanation: Explanation, digit: Tensor | float) -> Tensor:
        scale = explanation.temperature
        if explanation.mode != "processed":
            return scale * self._gap(given, self.predicted(explanation), digit)
        digit = digit + self.scores.exact.error(explanation.sampling)
        gap = scale * self._gap(given, self.predicted(explanation), digit)
        slack = EDGE_SLACK * self.scores.noise
        lowest, highest = self.predicted(explanation, slack), self.predicted(explanation, -slack)
        beyond = scale * self._gap(given, given.clamp(lowest, highest), digit)
        return beyond.maximum(gap.clamp(max=_GAP_AT_AN_EDGE))

    def _gap(self, given: Tensor, predicted: Tensor, digit: Tensor | float) -> Tensor:
        nearest = predicted.clamp(given - digit, given + digit)
        return (_log_odds(nearest) - _log_odds(predicted)).abs() / self.scores.noise

    @cached_property
    def _last_digit(self) -> Tensor | float:
        """How far a logprob may have moved if the file holds them in few bits or decimals."""
        sizes = self.scores.recorded.abs().nan_to_num(0, 0)
        if sizes.count_nonzero() == 0:
            return 0.0
        largest = sizes.amax(1)
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(sizes.to(dtype).float(), sizes):
                return torch.finfo(dtype).eps * (largest / 2 + 1)  # its sum was rounded too
        for decimals in range(2, 6):
            if torch.allclose(sizes.double().round(decimals=decimals), sizes.double(), 1e-7, 0):
                return math.pow(10, -decimals) / 2
        return 0.0


def _log_odds(logprobs: Tensor) -> Tensor:
    return logprobs - (_CERTAIN - logprobs.expm1()).log()
