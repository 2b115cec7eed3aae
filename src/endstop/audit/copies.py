"""Samples of one prompt that are equal, where chance does not account for it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from endstop.audit.error_budget import log_choose, needed_evidence
from endstop.audit.hypotheses import Sampling
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import Scores
from endstop.audit.survey import Copies, Survey, identity


class Improbable(NamedTuple):
    """A set of copies, and those of them that were rescored."""

    copies: Copies
    indexes: list[int]
    surprise: float  # minus the logprob of one


class CopyTest:
    """Judges the survey's sets of copies. Short, peaked or greedy samples are equal by right."""

    def __init__(self, survey: Survey, rollouts: Sequence[Rollout]) -> None:
        self._survey = survey
        keys = {index: identity(each)[1] for index, each in enumerate(rollouts)}
        self._keys = {index: key for index, key in keys.items() if key in survey.copies}
        self.not_rescored = len(survey.copies) - len(set(self._keys.values()))

    def improbable(self, scores: Scores, *samplings: Sampling) -> dict[bytes, Improbable]:
        """The sets that are so under each of `samplings`."""
        if not self._keys or not all(each.temperature for each in samplings):
            return {}
        surprises = [
            scores.sums(-scores.exact.logprobs("processed", each, slack=-scores.noise))
            for each in samplings
        ]
        rescored: dict[bytes, list[int]] = defaultdict(list)
        for index in sorted(self._keys.keys() & scores.rollouts()):
            rescored[self._keys[index]].append(index)
        found = {}
        for key, indexes in rescored.items():
            copies, surprise = self._survey.copies[key], min(each[indexes[0]] for each in surprises)
            count = len(copies.rows)
            ways = log_choose(max(self._survey.group_sizes[copies.group], count), count)
            if (count - 1) * surprise - ways > needed_evidence(self._survey.lengths.total()):
                found[key] = Improbable(copies, indexes, surprise)
        return found
