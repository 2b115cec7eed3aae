"""Output penalties in a later leg. The engine restarts its counts, so ours go as a bias."""

from collections import Counter
from typing import Any

from endstop.backends.outside.dialect import Dialect
from endstop.contract.limits import MAX_LOGIT_BIAS
from endstop.contract.sample import Sample
from endstop.contract.support import Support, Verdict


def carry_penalties(
    sample: Sample,
    output: list[int],
    asked: dict[str, Any],
    bias: dict[int, float],
    dialect: Dialect,
    strict: bool,
) -> tuple[Verdict, ...]:
    """Add the penalties of `output` to a leg's `bias` and settings, and say what is not exact.

    The engine's own frequency penalty adds to the bias exactly. Its presence penalty does not: a
    token that comes again pays twice. The exact way around that is a request for each token.
    """
    params, limit = sample.params, dialect.max_bias_ids
    costs = {
        token: params.presence_penalty + params.frequency_penalty * count
        for token, count in Counter(output).items()
    }
    unlisted = sorted(costs.keys() - bias.keys(), key=lambda token: (-abs(costs[token]), token))
    left_out = unlisted[max(0, limit - len(bias)) :] if limit else []
    for token in costs.keys() - left_out:
        before = bias.get(token, 0)
        if before > MAX_LOGIT_BIAS:  # it is forced, on an engine that takes any bias
            bias[token] = before - costs[token]
        elif before > -MAX_LOGIT_BIAS:  # a ban stays one
            bias[token] = max(-MAX_LOGIT_BIAS, min(MAX_LOGIT_BIAS, before - costs[token]))

    if left_out:
        reason = f"the output has more distinct tokens than the {limit:,} that its bias takes"
        used = [name for name in ("presence_penalty", "frequency_penalty") if getattr(params, name)]
        return tuple(Verdict(name, Support.APPROXIMATE, reason, "leave it out") for name in used)
    is_resumed = bool(sample.output_token_ids)
    if not is_resumed or (params.presence_penalty and (strict or params.temperature == 0)):
        asked |= {"presence_penalty": 0.0, "frequency_penalty": 0.0, "max_tokens": 1}
    elif params.presence_penalty:
        reason = "in a resumed sample, a token from before that comes again pays it twice"
        way_out = "turn strict on, which costs a request for each token"
        return (Verdict("presence_penalty", Support.APPROXIMATE, reason, way_out),)
    return ()
