"""Single logprobs that are far off. The other tests look at many, and shrug these off."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from endstop.audit.gaps import Gaps
from endstop.audit.parts import Part
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import SAMPLED, Scores
from endstop.backends.outside.connection import NO_MASS
from endstop.contract.names import counted

_FAR = 3.0  # nats
_FAR_IN_NOISE = 20.0


def without_placeholders(scores: Scores) -> tuple[Scores, list[int]]:
    """And the rollouts that surely have one: 0 for an unlikely token, or no mass for the best."""
    own, depths = scores.recorded[:, 1], scores.exact.token_depths[:, SAMPLED]
    are_sure = ((own == 0) & (depths > _FAR)) | ((own <= NO_MASS) & (depths == 0))
    if not are_sure.any():
        return scores, []
    may_be = (scores.recorded == 0) | (scores.recorded <= NO_MASS)
    recorded = scores.recorded.masked_fill(may_be, math.nan)
    return replace(scores, recorded=recorded), scores[are_sure].rollouts()


def notes_on_outliers(
    parts: Sequence[Part], rollouts: Sequence[Rollout], explained_rows: set[int]
) -> Iterator[str]:
    found: list[tuple[float, int, int, float, float]] = []
    for part in parts:
        gaps, scores = Gaps(part.scores), part.scores
        recorded, predicted = gaps.recorded(part.logprobs), gaps.predicted(part.logprobs)
        sizes = (recorded - predicted).abs()
        are_far = (sizes > _FAR) & (gaps.lenient(part.logprobs) > _FAR_IN_NOISE)
        columns = sizes, scores.rollout, scores.position, recorded, predicted
        found += zip(*(each[are_far].tolist() for each in columns), strict=True)
    if found := [each for each in found if rollouts[each[1]].row not in explained_rows]:
        _, index, position, given, rescored = max(found)
        yield (
            f"The logprobs of {counted(len(found), 'token')} are over {_FAR:g} nats off, and no "
            f"cause accounts for that. The worst is in row {rollouts[index].row} at position "
            f"{position}: {given:.2f}, where rescoring gives {rescored:.2f}. If such tokens were "
            "not sampled, give a loss_mask."
        )
