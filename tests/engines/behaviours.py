"""Checks that the tests make on every path, in this process or in an engine's own."""

import time
import warnings
from dataclasses import replace

from endstop import Request
from endstop.diagnose.case import Outcome, Staged
from endstop.diagnose.cases import CASES
from endstop.diagnose.probe import PERIOD, Probe

LONG = 1900  # tokens: seconds of work for any engine here


def script(text):
    return list(text.encode().ljust(PERIOD, b"-"))


def crowded_differences(llm):
    """The scripted cases that fail when all are sent at once."""
    probe = Probe(llm.checkpoint)
    staged = [Staged(case, probe) for case in CASES if case.group != "bans and penalties"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = llm.generate([each.request for each in staged], return_exceptions=True)
    return [
        f"{each.case.name}: {result}"
        for each, result in zip(staged, results, strict=True)
        if type(result).__name__ != "RefusedError"
        and (isinstance(result, Exception) or not _is_expected(result, each.expected))
    ]


def _is_expected(completion, expected):
    return Outcome.of(completion) == replace(
        expected, token_ids=expected.token_ids or completion.token_ids
    )


def tokens_wasted_on_a_hidden_stop(llm, tokens_generated):
    """What the engine generates for a long request that only Endstop sees end at its 6th token."""
    before = settled(tokens_generated)
    request = Request(script("a!bcd!"), greedy=True, max_tokens=LONG, min_tokens=3, stop="!")
    [done] = llm.generate(request)
    assert done.text == "a!bcd"
    wasted = settled(tokens_generated) - before
    assert wasted >= 6, "the counter does not count"
    return wasted - 6


def settled(counter):
    last = counter()
    while time.sleep(1) or (now := counter()) != last:
        last = now
    return last
