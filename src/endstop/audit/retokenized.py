"""Ids that were made by decoding the sampled ones and encoding the text again.

Most samples are canonical anyway, so that alone is no evidence. If the logprobs are still those of
the sampled ids, they agree up to the first id that changed, and there they are of another spelling.
If there are no such logprobs, what shows is that other spellings never come.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from endstop.audit.error_budget import log_choose, needed_evidence
from endstop.audit.gaps import Explanation, Gaps
from endstop.audit.hypotheses import Sampling
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import DRAWN, FIRST_SPELLING, PREVIOUS, SAMPLED, Scores
from endstop.audit.spellings import Spellings
from endstop.checkpoint import Checkpoint
from endstop.contract.names import quote

# In units of the file's own noise, which is far below bfloat16's if it was made in float32.
_JUMP, _MATCH, _AGREES = 10.0, 4.0, 2.0
_LEAST_NOISE = 0.05
_GAP_AT_THE_LOWER_QUARTILE = 0.3  # in a bfloat16 file
_LONGEST_SLIP, _TOKENS_TO_SEE_A_SLIP = 3, 6
_EVIDENCE_OF_A_SIGN = 12.0  # nats: about how rarely a sound rollout shows one


@dataclass(frozen=True)
class Break:
    """Where a rollout's logprobs stop being those of its ids."""

    position: int
    sign: str | None  # what shows that encoding did it, if anything does


def find_breaks(
    checkpoint: Checkpoint, rollouts: Sequence[Rollout], scores: Scores, explanation: Explanation
) -> dict[int, Break]:
    """Of the canonical rollouts, by index. Other weights break them too, but with no sign."""
    gaps, spellings = Gaps(scores), Spellings(checkpoint)
    telling = gaps.lenient(explanation)[gaps.weights(explanation) > 0.5]
    if not len(telling):
        return {}
    noise = min(max(float(telling.quantile(0.25)) / _GAP_AT_THE_LOWER_QUARTILE, _LEAST_NOISE), 1.0)
    breaks = {}
    for index in scores[gaps.lenient(explanation) > _JUMP * noise].rollouts():
        if spellings.is_canonical(rollouts[index].token_ids):
            own = Gaps(scores[scores.rollout == index])
            breaks[index] = _break(checkpoint, rollouts[index], own, explanation, noise)
    return breaks


def have_signs(breaks: dict[int, Break]) -> bool:
    """Among many breaks a few have a sign by chance, so the signs count only if they are common."""
    return 2 * sum(each.sign is not None for each in breaks.values()) >= len(breaks)


def evidence_of(breaks: dict[int, Break]) -> float:
    return _EVIDENCE_OF_A_SIGN * sum(each.sign is not None for each in breaks.values())


def _break(
    checkpoint: Checkpoint, rollout: Rollout, gaps: Gaps, explanation: Explanation, noise: float
) -> Break:
    scores, sizes = gaps.scores, gaps.lenient(explanation) / noise
    jump = int((sizes > _JUMP).nonzero()[0])
    # The first id that changed may happen to have nearly the same logprob.
    for entry in (jump, jump - 1) if jump and sizes[jump - 1] > _MATCH else (jump,):
        if sizes[:entry].nansum() > _AGREES * entry + _JUMP:
            continue
        position, recorded = int(scores.position[entry]), float(gaps.recorded(explanation)[entry])
        token = rollout.token_ids[position]
        here = f"Row {rollout.row} has {quote(checkpoint.text_of([token]))} at position {position}"
        one = Gaps(scores[torch.tensor([entry])])
        for column, other in enumerate(scores.token_ids[entry].tolist()):
            is_other_spelling = column >= FIRST_SPELLING and other != token
            if (
                is_other_spelling
                and one.lenient(explanation._replace(token=column)) < _MATCH * noise
            ):
                text = quote(checkpoint.text_of([other]))
                return Break(
                    position, f"{here}, but its logprob, {recorded:.3f}, is that of {text}."
                )
        if "\ufffd".encode() in checkpoint.bytes_of(
            rollout.token_ids[max(position - 3, 0) : position + 3]
        ):
            return Break(position, f"{here}, where decoding replaced bytes that were not UTF-8.")
        has_agreed = gaps.weights(explanation)[:entry].sum() >= 2
        if has_agreed and _slips(gaps.recorded(explanation), gaps.predicted(explanation), entry):
            return Break(position, f"{here}, and from there its logprobs are out of step.")
    if _falls_into_step(gaps.recorded(explanation), gaps.predicted(explanation)):
        return Break(0, f"Row {rollout.row}'s logprobs are out of step only up to its middle.")
    return Break(int(scores.position[jump]), None)


def _falls_into_step(recorded: Tensor, predicted: Tensor) -> bool:
    """As when the logprobs were lined up with the end of the new ids."""
    tokens = torch.arange(len(recorded))[_LONGEST_SLIP:-_LONGEST_SLIP]
    if len(tokens) < 2 * _TOKENS_TO_SEE_A_SLIP:
        return False
    slips = torch.arange(-_LONGEST_SLIP, _LONGEST_SLIP + 1)
    differences = (recorded[tokens + slips[:, None]] - predicted[tokens]).abs()
    head = differences[:, :_TOKENS_TO_SEE_A_SLIP].nanmean(1)
    tail, slip = differences[:, -_TOKENS_TO_SEE_A_SLIP:].nanmean(1), head.argmin()
    return bool(10 * head[slip] < head[_LONGEST_SLIP] and 3 * tail[_LONGEST_SLIP] < tail[slip])


def _slips(recorded: Tensor, predicted: Tensor, entry: int) -> bool:
    """Whether the logprobs after `entry` fit far better a few positions away."""
    tokens = torch.arange(len(recorded))[entry + _LONGEST_SLIP : -_LONGEST_SLIP]
    if len(tokens) < _TOKENS_TO_SEE_A_SLIP:
        return False
    slips = torch.arange(-_LONGEST_SLIP, _LONGEST_SLIP + 1)
    differences = (recorded[tokens + slips[:, None]] - predicted[tokens]).abs().nanmean(1)
    return bool(3 * differences.min() < differences[_LONGEST_SLIP])


def missing_spellings(
    checkpoint: Checkpoint,
    rollouts: Sequence[Rollout],
    scores: Scores,
    claimed: Sampling,
    tries: float,
) -> tuple[int, int, float] | None:
    """A sign test of each token against one that was drawn in its place.

    Gives how many of the tokens, and how many of the draws, encoding would change, and the
    evidence, if the tokens are too canonical to have been sampled.
    """
    spellings = Spellings(checkpoint)
    if not all(spellings.is_canonical(rollouts[index].token_ids) for index in scores.rollouts()):
        return None
    usable = scores.position > 0
    if (cut := scores.exact.cut(claimed)) is not None:
        usable &= scores.exact.token_depths[:, DRAWN] <= cut
    # Part of a character has no text of its own to encode.
    is_text = [
        all(token in checkpoint.plain_texts for token in each)
        for each in scores.token_ids[:, [SAMPLED, PREVIOUS, DRAWN]].tolist()
    ]
    if not (usable := usable & torch.tensor(is_text)).any():
        return None
    sampled, before, drawn = scores.token_ids[usable][:, [SAMPLED, PREVIOUS, DRAWN]].T.tolist()
    kept = [
        spellings.are_kept([[*p] for p in zip(before, ids, strict=True)])
        for ids in (sampled, drawn)
    ]
    real = sum(other and not own for own, other in zip(*kept, strict=True))
    expected = sum(own and not other for own, other in zip(*kept, strict=True))
    pairs = real + expected
    evidence = pairs * math.log(2) - log_choose(pairs, real) - math.log(real + 1)
    return (
        (real, expected, evidence)
        if 4 * real < expected and evidence > needed_evidence(tries)
        else None
    )
