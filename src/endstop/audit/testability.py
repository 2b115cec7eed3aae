"""Which tests a rollout's claims allow."""

from endstop.audit.rollouts import Rollout
from endstop.contract.params import SAMPLING_VALUES, Kind, settings_of_kind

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
    is_unmasked = rollout.is_ours or not rollout.params.constraint
    return has_known_distribution(rollout) or (is_raw and is_unmasked)
