"""Notes on what a sample is too small to tell."""

import math
from collections.abc import Iterator

from endstop.audit.error_budget import needed_evidence
from endstop.audit.gaps import Gaps
from endstop.audit.hypotheses import Sampling, prior_cost
from endstop.audit.parts import Part
from endstop.contract.names import counted

_TOKENS_FOR_WEIGHTS, _TOKENS_FOR_SETTINGS = 300, 20
_MARGIN = 1.5  # of the expected evidence over the needed, for a test to be likely to get it


def notes_on_power(parts: list[Part]) -> Iterator[str]:
    tokens = sum(len(each.scores) for each in parts)
    telling = sum(float(Gaps(each.scores).weights(each.logprobs).sum()) for each in parts)
    if 0 < telling < _TOKENS_FOR_WEIGHTS:
        yield (
            f"Too little data to see a small change of weights. That takes {_TOKENS_FOR_WEIGHTS} "
            f"logprobs of tokens that were not certain, and there are {math.ceil(telling)}."
        )
    if untested := sum(len(each.scores) for each in parts if not each.tokens):
        yield f"The temperature and filters of {counted(untested, 'token')} could not be tested."
    blind: dict[str, int] = {}
    for part in parts:
        for name in _unseen_faults(part, tokens / len(part.scores)):
            blind[name] = blind.get(name, 0) + len(part.scores)
    for name, count in blind.items():
        yield f"Too little data to rule out {name}, in {count:,} of {counted(tokens, 'token')}."


def _unseen_faults(part: Part, tries: float) -> Iterator[str]:
    """Typical faults that neither the logprobs nor the tokens would be likely to show."""
    truth, tokens = part.truth, part.tokens
    if tokens is None or not truth.temperature or tokens.is_replayed.any():
        return
    logits = tokens.scores.exact
    shown_in = (
        part.logprobs.mode
        if Gaps(part.scores).weights(part.logprobs).sum() > _TOKENS_FOR_SETTINGS
        else "raw"
    )
    if shown_in == "raw" and truth.temperature == part.claimed.sampling.temperature:
        # The two temperatures' divergence, from the curvature of the log partition function.
        inverse = 1 / truth.temperature
        low, middle, high = (logits.mass(1 / (inverse * f)).log().sum() for f in (0.9, 1, 1.1))
        expected = float(low - 2 * middle + high) / 0.1**2 * (0.3 / 1.3) ** 2 / 2
        if expected < _MARGIN * (needed_evidence(tries) + prior_cost(Sampling(), Sampling(0.7))):
            yield "a temperature that is off by 30%"
    if shown_in != "processed" and truth == truth.unfiltered:
        filtered = truth.with_value("top_p", 0.9)
        needed = needed_evidence(tries) + prior_cost(filtered, truth)
        if tokens.expected_outside(filtered, truth) < needed:
            yield "an unclaimed filter such as top_p=0.9"
