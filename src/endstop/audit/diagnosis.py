"""From rescored tokens to findings. Each test sees only what the earlier ones left unexplained."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from endstop.audit import findings, retokenized
from endstop.audit.copies import CopyTest, Improbable
from endstop.audit.drift import drifted
from endstop.audit.findings import Weighed, rows_with_other_logprobs
from endstop.audit.gaps import ANOTHER_MODEL, Explanation, Gaps, total
from endstop.audit.hypotheses import Sampling
from endstop.audit.outliers import without_placeholders
from endstop.audit.part_findings import findings_of
from endstop.audit.parts import Part, misfits_by_rollout, split_by_logprobs
from endstop.audit.report import Finding
from endstop.audit.retokenized import Break
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import Scores
from endstop.audit.spellings import Spellings
from endstop.audit.stale import is_mixture_of_experts, missed_in_replay, stale_logprobs
from endstop.audit.survey import Survey
from endstop.audit.testability import has_known_distribution
from endstop.audit.token_fit import TokenFit, with_only_our_noise
from endstop.checkpoint import Checkpoint

_MOST_UNFAIR = 0.3  # with more of the rollouts picked out by their tokens, the rest are biased


class Diagnosis:
    """`scores` are of `rollouts`, which are the survey's sample and then its suspects."""

    def __init__(
        self, checkpoint: Checkpoint, survey: Survey, rollouts: Sequence[Rollout], scores: Scores
    ) -> None:
        self._checkpoint, self._survey = checkpoint, survey
        self._rollouts, self._scores = rollouts, scores
        self.parts: list[Part] = []
        self._breaks: dict[int, Break] = {}
        self._found: list[Weighed] = []
        self._miscounted: list[Rollout] = []  # with no break, but too many or few logprobs
        self._missed_in_replay: list[int] = []
        self._placeholders: dict[int, str] = {}  # by row, its claimed mode
        self._copy_test = CopyTest(survey, rollouts)
        self._copies: dict[bytes, Improbable] = {}
        groups: dict[tuple[Explanation, bool], list[int]] = defaultdict(list)
        for index in scores.rollouts():
            params = rollouts[index].params
            claimed = Explanation(params.logprobs_mode, Sampling.of(params))
            groups[claimed, has_known_distribution(rollouts[index])].append(index)
        scores = with_only_our_noise(
            scores, [(key[0].sampling, own) for key, own in groups.items()]
        )
        for (claimed, is_known), indexes in sorted(groups.items(), key=lambda g: -len(g[1])):
            for part in self._explain_logprobs(scores[scores.of_rollouts(indexes)], claimed):
                self.parts.append(part)
                if is_known:
                    self._explain_tokens(part)
                    samplings = claimed.sampling, part.truth
                    self._copies |= self._copy_test.improbable(part.scores, *samplings)

    def findings(self) -> list[Finding]:
        found = [*self._of_ids(), *self._found]
        for part in self.parts:
            found += findings_of(part, self._rows(part.scores.rollouts()))
        has_experts = is_mixture_of_experts(self._checkpoint)
        if stale := stale_logprobs(self.parts, self._rollouts, has_experts):
            found.append(findings.weights(stale, self._rows(stale.indexes)))
        if self._missed_in_replay:
            found.append(findings.replay_missed(self._rows(self._missed_in_replay)))
        if sets := list(self._copies.values()):
            found.append(findings.identical_samples(sets, self._copy_test.not_rescored))
        # Ids that became fewer are padded, and ids that became more pass max_tokens.
        if not set(self._survey.overruns.rows) <= set(self._rows(self._breaks)):
            found.append(findings.past_stop(self._survey.overruns))
        if rows := sorted(
            self._placeholders.keys() - rows_with_other_logprobs(f for _, f in found)
        ):
            found.append(findings.placeholders(self._placeholders[rows[0]], rows))
        return findings.likeliest_first(found)

    def _explain_logprobs(self, scores: Scores, claimed: Explanation) -> list[Part]:
        """Breaks are looked for before the fit, which they would spoil, and again under it."""
        scores, indexes = without_placeholders(scores)
        self._placeholders |= dict.fromkeys(self._rows(indexes), claimed.mode)
        scores = self._up_to_breaks(scores, claimed)
        if not len(scores):
            return []
        hints = list(dict.fromkeys(each.logprobs for each in self.parts if each.logprob_evidence))
        parts = split_by_logprobs(scores, claimed, hints)
        for part in parts:
            if not part.logprobs.is_shifted:
                part.scores = self._up_to_breaks(part.scores, part.logprobs, by_counts_too=True)
        return [each for each in parts if len(each.scores)]

    def _up_to_breaks(
        self, scores: Scores, explanation: Explanation, by_counts_too: bool = False
    ) -> Scores:
        breaks = retokenized.find_breaks(self._checkpoint, self._rollouts, scores, explanation)
        found = dict(breaks) if retokenized.have_signs(breaks) else {}
        for index in scores.rollouts() if by_counts_too else ():
            if self._rollouts[index].extra_logprobs and index in breaks:
                found[index] = breaks[index]
            elif self._rollouts[index].extra_logprobs and index not in self._breaks:
                self._miscounted.append(self._rollouts[index])
        self._breaks = found | self._breaks
        ends = torch.full((len(self._rollouts),), math.inf)
        for index, each in found.items():
            ends[index] = each.position
        return scores[scores.position < ends[scores.rollout]]

    def _explain_tokens(self, part: Part) -> None:
        scores, claimed = part.scores, part.claimed.sampling
        indexes, tries = set(scores.rollouts()), len(self._scores) / len(scores)
        if len(indexes & self._breaks.keys()) > _MOST_UNFAIR * len(indexes):
            return
        left_out = {*self._breaks, *range(len(self._survey.sample), len(self._rollouts))}
        # Copies that chance did not make are one draw, however many they are.
        for each in self._copy_test.improbable(scores, claimed).values():
            left_out.update([index for index in each.indexes if index not in left_out][1:])
        off = drifted(misfits := misfits_by_rollout(scores, part.logprobs))[0]
        for index in off:
            if Gaps(scores[scores.rollout == index]).mean_difference(part.logprobs) > ANOTHER_MODEL:
                left_out.add(index)
        if not len(fair := scores[~scores.of_rollouts(list(left_out))]):
            return
        noise_ratio = total([misfits[index] for index in off if index not in left_out]).ratio
        part.settle(TokenFit(fair, noise_ratio), tries)
        if missed := missed_in_replay(part, len(self._rollouts)):
            self._missed_in_replay += missed
            part.unsettle()
        elif self._are_too_canonical(part, tries):
            part.unsettle()

    def _are_too_canonical(self, part: Part, tries: float) -> bool:
        """Encoding makes tokens look hotter. Colder or filtered ones are more canonical anyway."""
        assert part.tokens is not None
        scores, claimed = part.tokens.scores, part.claimed.sampling
        if not claimed.temperature or part.truth.temperature < claimed.temperature:
            return False
        if part.tokens.expected_outside(part.truth, claimed) > 1 or part.logprob_evidence:
            return False
        seen = retokenized.missing_spellings(
            self._checkpoint, self._rollouts, scores, claimed, tries
        )
        if seen:
            self._found.append(findings.too_canonical(*seen, self._rows(scores.rollouts())))
        return seen is not None

    def _of_ids(self) -> Iterator[Weighed]:
        breaks: dict[Rollout, Break | None] = {
            self._rollouts[index]: each for index, each in sorted(self._breaks.items())
        }
        spellings, miscounted = Spellings(self._checkpoint), self._miscounted
        # Decoding drops a final stop token, and a change at the very end leaves no break to see.
        may_be_encoded = all(spellings.is_canonical(each.token_ids) for each in miscounted)
        limits = self._survey.limits
        may_hide_a_break = (
            each.extra_logprobs > 0 or len(each.token_ids) > limits.get(each, math.inf)
            for each in miscounted
        )
        if may_be_encoded and (breaks or all(may_hide_a_break)):
            breaks, miscounted = breaks | dict.fromkeys(miscounted), []
        unseen = set(self._survey.miscounted_rows) - set(self._rows(self._scores.rollouts()))
        if breaks:
            yield findings.retokenized(
                breaks, sorted(unseen), retokenized.evidence_of(self._breaks)
            )
        if miscounted:
            yield findings.miscounted(miscounted, sorted(unseen))

    def _rows(self, indexes: Iterable[int]) -> list[int]:
        return sorted({self._rollouts[index].row for index in indexes})
