"""The one budget of false alarms that all the audit's tests share.

Evidence is in nats. That of the tokens is a likelihood ratio, which by Ville's inequality passes
log(1 / alpha) with a chance of at most alpha if the claims are true. That of the logprobs rests on
a model of rounding noise, so benchmarks/audit.py measures how often the whole audit errs.
"""

import math

FALSE_ALARM_RATE = 0.002
_TESTS = ("tokens", "logprobs", "weights", "retokenized", "identical_samples")


def needed_evidence(tries: float = 1) -> float:
    """The evidence for a finding, from a test that is run on so many parts of a file."""
    return math.log(len(_TESTS) * max(tries, 1) / FALSE_ALARM_RATE)


def log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
