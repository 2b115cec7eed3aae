"""Which tests a rollout's claims allow, and which of its tokens they can judge."""

from collections.abc import Sequence

from endstop.audit.compact_logits import BANNED
from endstop.audit.rollouts import Rollout
from endstop.audit.scores import SAMPLED, Scores
from endstop.audit.wording import name_rows
from endstop.checkpoint import Checkpoint
from endstop.contract.names import counted
from endstop.contract.params import SAMPLING_VALUES, Kind, settings_of_kind

_MISSED_ENDINGS = 5.0  # chance gives none where so many are expected less than once in 100 times
_MAY_END = 0.01
_SHAPE_THE_DISTRIBUTION = {*SAMPLING_VALUES, *settings_of_kind(Kind.BAN), "min_tokens"}


def why_unknown(rollout: Rollout) -> str | None:
    """Why the distribution that its tokens were drawn from cannot be rebuilt, if so."""
    if rollout.params.beam_width > 1:
        return "came from beam search"
    if rollout.params.constraint:
        return "had a grammar, which each engine masks in its own way"
    if rough := sorted(_SHAPE_THE_DISTRIBUTION.intersection(rollout.approximate)):
        return f"declare {' and '.join(rough)} approximate"
    return None


def has_known_distribution(rollout: Rollout) -> bool:
    return why_unknown(rollout) is None


def can_be_rescored(rollout: Rollout) -> bool:
    """Raw logprobs need only the model. Left to itself, an engine may mask even those."""
    is_raw = rollout.params.logprobs_mode == "raw" and rollout.logprobs is not None
    is_vouched_for = rollout.is_ours and "logprobs_mode" not in rollout.approximate
    is_unmasked = is_vouched_for or not rollout.params.constraint
    return has_known_distribution(rollout) or (is_raw and is_unmasked)


def testable(
    scores: Scores, rollouts: Sequence[Rollout], checkpoint: Checkpoint
) -> tuple[Scores, list[str]]:
    """Leaves out the tokens at which a wrong claim about bans would pass for another cause."""
    notes, left_out = [], scores.exact.token_depths[:, SAMPLED] >= BANNED
    if rows := sorted({rollouts[index].row for index in scores[left_out].rollouts()}):
        notes.append(
            f"The claimed min_tokens or bad_words bans a token of {name_rows(rows)}, so it was "
            "not applied. Those tokens were left out."
        )
    has_eos = not checkpoint.eos_token_ids.isdisjoint(scores.token_ids[:, SAMPLED].tolist())
    if not has_eos and (expected := float(scores.eos_chance.sum())) > _MISSED_ENDINGS:
        may_end = scores.eos_chance > _MAY_END
        left_out |= may_end
        notes.append(
            f"No EOS id comes, where about {expected:,.0f} would. If it was banned, claim "
            f"min_tokens. {counted(int(may_end.sum()), 'token')} in its place were left out."
        )
    return scores[~left_out], notes
