"""From rescored tokens to findings. Each test sees only what the earlier ones left unexplained."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from endstop.audit import findings, retokenized
from endstop.audit.drift import drifted
from endstop.audit.error_budget import log_choose, needed_evidence
from endstop.audit.findings import Weighed
from endstop.audit.gaps import Explanation, Gaps, Misfit, total
from endstop.audit.hypotheses import Sampling
from endstop.audit.part_findings import findings_of
from endstop.audit.parts import Part, misfits_by_rollout, split_by_logprobs
from endstop.audit.report import Finding
from endstop.audit.retokenized import Break
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import Scores
from endstop.audit.spellings import Spellings
from endstop.audit.survey import Copies, Survey, identity
from endstop.audit.testability import has_known_distribution
from endstop.audit.token_fit import TokenFit
from endstop.checkpoint import Checkpoint

# Logprobs that are further off, in nats, are of a model whose tokens these weights cannot judge.
_ANOTHER_MODEL = 0.3
_MOST_RESPELLED = 0.3  # beyond this share, the rollouts that are left are not a fair sample
_SOUND_REPLAY_MISSES = 0.02


class Diagnosis:
    """`scores` are of `rollouts`, which are the survey's sample and then its suspects."""

    def __init__(
        self, checkpoint: Checkpoint, survey: Survey, rollouts: Sequence[Rollout], scores: Scores
    ) -> None:
        self._checkpoint, self._survey, self._scores = checkpoint, survey, scores
        self.rollouts = rollouts
        self.parts: list[Part] = []
        self._breaks: dict[int, Break] = {}
        self._too_canonical: list[Weighed] = []
        self._copies = {
            index: survey.copies[key]
            for index in scores.rollouts()
            if (key := identity(rollouts[index])[1]) in survey.copies
        }
        groups: dict[tuple[Explanation, bool], list[int]] = defaultdict(list)
        for index in scores.rollouts():
            params = rollouts[index].params
            claimed = Explanation(params.logprobs_mode, Sampling.of(params))
            groups[claimed, has_known_distribution(rollouts[index])].append(index)
        for (claimed, is_known), indexes in sorted(groups.items(), key=lambda g: -len(g[1])):
            for part in self._explain_logprobs(scores[scores.of_rollouts(indexes)], claimed):
                self.parts.append(part)
                if is_known:
                    self._explain_tokens(part)

    def findings(self) -> list[Finding]:
        found = [*self._of_ids(), *self._too_canonical, *self._of_weights(), *self._of_copies()]
        for part in self.parts:
            found += findings_of(part, self._rows(part.scores.rollouts()))
        respelled = self._rows(list(self._breaks))
        # Ids that became fewer are padded, and encoding can make a stop id out of text.
        if not set(self._survey.overruns.rows) <= set(respelled):
            found.append(findings.past_stop(self._survey.overruns))
        return findings.likeliest_first(found)

    def _explain_logprobs(self, scores: Scores, claimed: Explanation) -> list[Part]:
        """Breaks are looked for before the fit, which they would spoil, and again under it."""
        scores = self._up_to_breaks(scores, claimed)
        if not len(scores):
            return []
        hints = list({each.logprobs for each in self.parts if each.logprob_evidence})
        parts = split_by_logprobs(scores, claimed, hints)
        for part in parts:
            if not part.logprobs.is_shifted:
                part.scores = self._up_to_breaks(part.scores, part.logprobs, counts_too=True)
        return [each for each in parts if len(each.scores)]

    def _up_to_breaks(
        self, scores: Scores, explanation: Explanation, counts_too: bool = False
    ) -> Scores:
        breaks = retokenized.find_breaks(self._checkpoint, self.rollouts, scores, explanation)
        found = retokenized.with_signs(breaks)
        for index in scores.rollouts() if counts_too else ():
            if self.rollouts[index].extra_logprobs:
                whole = Break(len(self.rollouts[index].token_ids), None)
                found[index] = breaks.get(index, whole)
        self._breaks = found | self._breaks
        ends = torch.full((len(self.rollouts),), math.inf)
        for index, each in found.items():
            ends[index] = each.position
        return scores[scores.position < ends[scores.rollout]]

    def _explain_tokens(self, part: Part) -> None:
        scores, claimed, gaps = part.scores, part.claimed.sampling, Gaps(part.scores)
        indexes = set(scores.rollouts())
        if len(indexes & self._breaks.keys()) > _MOST_RESPELLED * len(indexes):
            return
        unfair = {*self._breaks, *range(len(self._survey.sample), len(self.rollouts))}
        # Copies that chance did not make are one draw, however many they are.
        for indexes_of_copies in self._improbable_copies(scores, claimed).values():
            unfair.update(indexes_of_copies[1:])
        off = drifted(misfits := misfits_by_rollout(scores, part.logprobs))[0]
        for index in off:
            if (
                Gaps(scores[scores.rollout == index]).mean_difference(part.logprobs)
                > _ANOTHER_MODEL
            ):
                unfair.add(index)
        if not len(fair := scores[~scores.of_rollouts(list(unfair))]):
            return
        ratio = total([misfits[index] for index in off if index not in unfair]).ratio
        tries = len(self._scores) / len(gaps.scores)
        part.settle(TokenFit(fair, claimed, ratio), tries)
        assert part.tokens is not None
        # Colder or filtered samples are more canonical too. Encoding makes tokens look hotter.
        is_narrower = part.tokens.expected_outside(part.truth, claimed) > 1
        if claimed.temperature and not (
            is_narrower or part.truth.temperature < claimed.temperature
        ):
            counts = retokenized.missing_spellings(
                self._checkpoint, self.rollouts, fair, claimed, tries
            )
            if counts and part.logprobs.sampling in (claimed, part.truth):
                self._too_canonical.append(
                    findings.too_canonical(*counts, self._rows(fair.rollouts()))
                )
                part.logprobs = part.logprobs._replace(sampling=claimed)
                part.tokens = part.sampled = None

    def _of_ids(self) -> list[Weighed]:
        spellings, respelled, miscounted = Spellings(self._checkpoint), {}, []
        for index, each in self._breaks.items():
            rollout = self.rollouts[index]
            if spellings.is_canonical(rollout.token_ids):
                respelled[rollout] = each
            else:
                miscounted.append(rollout)
        rescored = set(self._rows(self._scores.rollouts()))
        unseen = [row for row in self._survey.miscounted_rows if row not in rescored]
        found = [findings.miscounted(miscounted)] if miscounted else []
        if respelled:
            evidence = retokenized.evidence_of(self._breaks)
            found.append(findings.retokenized(respelled, unseen, evidence))
        return found

    def _of_weights(self) -> list[Weighed]:
        misfits: dict[tuple[int, str | None], Misfit] = {}
        differences, missed = [], []
        for part in self.parts:
            gaps, scores = Gaps(part.scores), part.scores
            columns = gaps.misfit_columns(part.logprobs)
            for index in scores.rollouts():
                for version, entries in self._by_version(scores, index).items():
                    misfits[index, version] = Misfit(*columns[entries].sum(0).tolist())
            differences.append((part, gaps))
            missed += self._missed_in_replay(part)
        off, evidence = drifted(misfits)
        if not off:
            return [findings.replay_missed(self._rows(missed))] if missed else []
        indexes = [index for index, _ in off]
        sizes = [
            (gaps.recorded(part.logprobs) - gaps.predicted(part.logprobs))[
                part.scores.of_rollouts(indexes)
            ]
            for part, gaps in differences
        ]
        difference = float(torch.cat(sizes).abs().nanmean())
        return [findings.weights(misfits, off, self._rows(indexes), difference, evidence)]

    def _by_version(self, scores: Scores, index: int) -> dict[str | None, Tensor]:
        """Masks of a rollout's entries. `None` has those whose weight version is unknown."""
        masks: dict[str | None, Tensor] = {None: scores.rollout == index}
        for version, start, end in self.rollouts[index].weight_versions:
            inside = masks[None] & (start <= scores.position) & (scores.position < end)
            masks[version], masks[None] = masks.get(version, inside) | inside, masks[None] & ~inside
        return {version: mask for version, mask in masks.items() if mask.any()}

    def _missed_in_replay(self, part: Part) -> list[int]:
        """With no logprobs, other weights still show as draws that the seed does not give."""
        if part.tokens is None or not part.truth.temperature:
            return []
        scores, missed = part.tokens.scores, []
        misses = scores.sums(part.tokens.replay_misses(part.truth))
        for index, count in scores.sums(part.tokens.is_replayed).items():
            excess = misses[index] / max(_SOUND_REPLAY_MISSES * count, 1e-9)
            if excess > 1 and self.rollouts[index].logprobs is None:
                evidence = misses[index] * (math.log(excess) - 1 + 1 / excess)  # Chernoff's bound
                missed += [index] if evidence > needed_evidence(len(self.rollouts)) else []
        return missed

    def _of_copies(self) -> list[Weighed]:
        found: dict[int, tuple[Copies, float]] = {}
        for part in (each for each in self.parts if each.tokens):
            still = self._improbable_copies(part.scores, part.truth)
            for key, (index, *_) in self._improbable_copies(
                part.scores, part.claimed.sampling
            ).items():
                if key in still:
                    found[key] = (
                        self._copies[index],
                        self._surprises(part.scores, part.truth)[index],
                    )
        if not found:
            return []
        unjudged = len(self._survey.copies) - len(set(map(id, self._copies.values())))
        return [findings.identical_samples(list(found.values()), unjudged)]

    def _improbable_copies(self, scores: Scores, sampling: Sampling) -> dict[int, list[int]]:
        """The rollouts of each set of copies that chance does not account for."""
        sizes, sets = self._survey.group_sizes, defaultdict(list)
        surprises = self._surprises(scores, sampling) if self._copies else {}
        for index in sorted(surprises.keys() & self._copies.keys()):
            copies = self._copies[index]
            count, size = len(copies.rows), max(sizes[copies.group], len(copies.rows))
            evidence = (count - 1) * surprises[index] - log_choose(size, count)
            if evidence > needed_evidence(self._survey.lengths.total()):
                sets[id(copies)].append(index)
        return sets

    def _surprises(self, scores: Scores, sampling: Sampling) -> dict[int, float]:
        """Minus each rollout's logprob."""
        if not sampling.temperature:
            return {}
        return scores.sums(-scores.exact.logprobs("processed", sampling, slack=-scores.noise))

    def _rows(self, indexes: Sequence[int]) -> list[int]:
        return sorted({self.rollouts[index].row for index in indexes})
