"""Other or stale weights: what is still off when all else is explained."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from endstop.audit.drift import drifted
from endstop.audit.error_budget import needed_evidence
from endstop.audit.gaps import Gaps, Misfit, total
from endstop.audit.parts import Part
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import Scores
from endstop.checkpoint import Checkpoint

_SOUND_REPLAY_MISSES = 0.02


class Stale(NamedTuple):
    """The rollouts, by index, whose logprobs are off in whole or in one weight version."""

    indexes: list[int]
    versions: list[str]  # those that are off in most of their rollouts
    misfit: Misfit
    rest: Misfit
    mean_difference: float
    evidence: float


def is_mixture_of_experts(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config | (checkpoint.config.get("text_config") or {})
    return any("experts" in key and type(size) is int and size > 1 for key, size in config.items())


def stale_logprobs(
    parts: Sequence[Part], rollouts: Sequence[Rollout], has_experts: bool
) -> Stale | None:
    misfits: dict[tuple[int, str | None], Misfit] = {}
    differences: dict[tuple[int, str | None], Tensor] = {}
    for part in parts:
        gaps = Gaps(part.scores)
        columns = gaps.misfit_columns(part.logprobs)
        sizes = (gaps.recorded(part.logprobs) - gaps.predicted(part.logprobs)).abs()
        for index in part.scores.rollouts():
            for version, entries in _by_version(part.scores, index, rollouts[index]).items():
                misfits[index, version] = Misfit(*columns[entries].sum(0).tolist())
                differences[index, version] = sizes[entries]
    off, evidence = drifted(misfits, has_experts)
    if not off:
        return None
    all_versions, off_versions = ([version for _, version in keys] for keys in (misfits, off))
    named = sorted({each for each in off_versions if each is not None})
    return Stale(
        indexes=[index for index, _ in off],
        versions=[
            each for each in named if 2 * off_versions.count(each) > all_versions.count(each)
        ],
        misfit=total([misfits[key] for key in off]),
        rest=total([misfits[key] for key in misfits.keys() - off]),
        mean_difference=float(torch.cat([differences[key] for key in off]).nanmean()),
        evidence=evidence,
    )


def missed_in_replay(part: Part, rollout_count: int) -> list[int]:
    """With no logprobs, other weights still show as draws that the seed does not give."""
    if part.tokens is None or not part.truth.temperature or not part.tokens.is_replayed.any():
        return []
    scores, missed = part.tokens.scores, []
    misses = scores.sums(part.tokens.replay_misses(part.truth))
    for index, count in scores.sums(part.tokens.is_replayed).items():
        excess = misses[index] / max(_SOUND_REPLAY_MISSES * count, 1e-9)
        if excess > 1 and scores.recorded[scores.rollout == index].isnan().all():
            evidence = misses[index] * (math.log(excess) - 1 + 1 / excess)  # Chernoff's bound
            missed += [index] if evidence > needed_evidence(rollout_count) else []
    return missed


def _by_version(scores: Scores, index: int, rollout: Rollout) -> dict[str | None, Tensor]:
    """Masks of a rollout's entries. `None` has those whose weight version is unknown."""
    masks: dict[str | None, Tensor] = {None: scores.rollout == index}
    for version, start, end in rollout.weight_versions:
        inside = masks[None] & (start <= scores.position) & (scores.position < end)
        masks[version], masks[None] = masks.get(version, inside) | inside, masks[None] & ~inside
    return {version: mask for version, mask in masks.items() if mask.any()}
