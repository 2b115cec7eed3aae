"""Which rollouts' logprobs are further off than rounding can explain."""

import math
from collections.abc import Hashable, Mapping
from statistics import median
from typing import TypeVar

from endstop.audit.error_budget import log_choose, needed_evidence
from endstop.audit.gaps import Misfit, total

Key = TypeVar("Key", bound=Hashable)

# An engine rounds at other places than transformers does, such as after the temperature.
_ALLOWED_RATIO = 1.4
_ALLOWED_OVER_THE_MEDIAN = 1.2  # the other rollouts show how much this engine really needs
# In a mixture of experts, rounding can flip a route, and that moves all the later tokens.
_ALLOWED_WITH_EXPERTS, _ALLOWED_AFTER_A_FLIP = 1.7, 3.5
_SURELY_OFF = 2.0


def evidence_of_drift(misfit: Misfit, allowed: float = _ALLOWED_RATIO) -> float:
    """Chernoff's bound for a mean of exponential gaps, whose tail is heavier than a normal's."""
    excess = misfit.ratio / allowed
    return misfit.tokens * (excess - 1 - math.log(excess)) if excess > 1 else 0.0


def is_within_noise(misfit: Misfit) -> bool:
    return evidence_of_drift(misfit) < needed_evidence()


def drifted(misfits: Mapping[Key, Misfit], has_experts: bool = False) -> tuple[list[Key], float]:
    """The parts that are off, and the evidence. It tries the worst one, the worst two and so on."""
    whole = total(list(misfits.values()))
    usual = whole.sound / max(whole.tokens, 1e-9)
    # A part's own sound gap is a noisy measure, so it may raise what is allowed but not lower it.
    parts = {
        key: each._replace(sound=max(each.sound, usual * each.tokens))
        for key, each in misfits.items()
        if each.tokens > 0
    }
    worst_first = sorted(parts, key=lambda key: -parts[key].ratio)
    typical = median([each.ratio for each in parts.values()] or [1])
    in_all, allowed = (
        _ALLOWED_RATIO,
        min(_ALLOWED_OVER_THE_MEDIAN * max(typical, 1), _ALLOWED_RATIO),
    )
    if has_experts:
        allowed = _ALLOWED_AFTER_A_FLIP
        in_all = max(_ALLOWED_WITH_EXPERTS, 1 + (allowed - 1) / max(len(parts), 1))
    tries, so_far = [(evidence_of_drift(whole, in_all) - math.log(2), whole)], Misfit()
    for count, key in enumerate(worst_first, 1):
        so_far = total([so_far, parts[key]])
        choices = log_choose(len(parts), count) + math.log(2 * count * (count + 1))
        tries.append((evidence_of_drift(so_far, allowed) - choices, so_far))
    evidence, worst = max(tries)
    if evidence < needed_evidence():
        return [], 0.0
    # Halfway, by ratio, between a sound part and those that gave the evidence.
    threshold = min(math.sqrt(worst.ratio), _SURELY_OFF)
    return [key for key in parts if parts[key].ratio > threshold], evidence
