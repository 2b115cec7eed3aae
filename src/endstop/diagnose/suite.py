"""Runs the contract suite through an `LLM` that serves the probe."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import ApproximateWarning, EndstopError, RefusedError
from endstop.contract.request import Request
from endstop.diagnose.case import NotInVocabularyError, Outcome, Staged
from endstop.diagnose.cases import CASES
from endstop.diagnose.distributions import DISTRIBUTIONS, Distribution
from endstop.diagnose.probe import PERIOD, Probe
from endstop.llm import LLM

# "refused" and "approximate" are differences that the backend declared. "differs" is a silent one.
Status = Literal["same", "refused", "approximate", "differs", "left out"]

_ROLLS = 16  # requests of PERIOD draws each
_LOGPROB_TOLERANCE = 0.02  # bfloat16 stays inside it, and the modes lie 0.16 or more apart


@dataclass(frozen=True)
class Finding:
    group: str
    name: str
    status: Status
    expected: str = ""
    actual: str = ""


# What was expected, what came, and the settings that the backend called approximate.
_Comparison = tuple[object, object, list[str]]


def run_suite(llm: LLM) -> Iterator[Finding]:
    probe = Probe(llm.checkpoint)
    for case in CASES:
        try:
            staged = Staged(case, probe)
        except NotInVocabularyError as error:
            yield Finding(case.group, case.name, "left out", actual=str(error))
        else:
            yield _judge(case.group, case.name, partial(_scripted, llm, staged))
    for each in DISTRIBUTIONS:
        yield _judge(each.group, each.name, partial(_distribution, llm, probe, each))
    for mode in ("raw", "tempered", "processed"):
        yield _judge("logprobs", f"{mode} logprobs", partial(_logprobs, llm, probe, mode))
    yield _judge("logprobs", "logprobs line up with ids", partial(_alignment, llm, probe))
    yield _judge("logprobs", "top logprobs", partial(_top_logprobs, llm, probe))
    yield _judge("logprobs", "prompt logprobs", partial(_prompt_logprobs, llm, probe))
    yield _judge("seeds", "a seed replays its sample", partial(_seeds, llm, probe))


def _judge(group: str, name: str, compare: Callable[[], _Comparison]) -> Finding:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ApproximateWarning)
            expected, actual, approximate = compare()
    except EndstopError as error:
        status: Status = "refused" if isinstance(error, RefusedError) else "differs"
        return Finding(group, name, status, actual=str(error))
    if expected == actual:
        return Finding(group, name, "same")
    return Finding(
        group, name, "approximate" if approximate else "differs", str(expected), str(actual)
    )


def _generate(llm: LLM, *requests: Request) -> list[Completion]:
    results = llm.generate(requests, return_exceptions=True)
    for result in results:
        if isinstance(result, EndstopError):
            raise result
    return [result for result in results if isinstance(result, Completion)]


def _joined(deltas: list[Delta]) -> Outcome:
    completion = deltas[-1].completion
    assert completion is not None
    token_ids = [token for delta in deltas for token in delta.token_ids]
    text = "".join(delta.text for delta in deltas)
    return Outcome(token_ids, text, completion.finish_reason, completion.stop_reason)


def _scripted(llm: LLM, staged: Staged) -> _Comparison:
    [completion] = _generate(llm, staged.request)
    actual = Outcome.of(completion)
    if actual == staged.expected:
        actual = _joined(list(llm.stream(staged.request)))
    return staged.expected, actual, completion.approximate


def _roll(probe: Probe, **settings: object) -> Request:
    return Request([probe.die] * PERIOD, {"max_tokens": PERIOD, **settings})


def _near(expected: list[float], actual: list[float] | None) -> list[float] | None:
    """`expected` itself if `actual` is within the tolerance of it, so that they compare equal."""
    if actual is None or len(actual) != len(expected):
        return actual
    near = all(abs(a - b) < _LOGPROB_TOLERANCE for a, b in zip(expected, actual, strict=True))
    return expected if near else actual


def _distribution(llm: LLM, probe: Probe, case: Distribution) -> _Comparison:
    done = _generate(llm, _roll(probe, n=_ROLLS, **case.settings))
    face_of = {token: face for face, token in enumerate(probe.faces)}
    faces = [face_of.get(token) for completion in done for token in completion.token_ids]
    expected = [round(chance, 2) for chance in case.chances]
    seen = [round(faces.count(face) / len(faces), 2) for face in face_of.values()]
    return expected, expected if case.fits(faces) else seen, done[0].approximate


def _logprobs(llm: LLM, probe: Probe, mode: str) -> _Comparison:
    request = _roll(probe, max_tokens=6, temperature=0.5, top_k=2, logprobs=0, logprobs_mode=mode)
    [done] = _generate(llm, request)
    weights = {token: p if mode == "raw" else p**2 for token, p in probe.faces.items()}
    total = sum(list(weights.values())[: 2 if mode == "processed" else None])
    expected = [math.log(weights.get(token, 1e-99) / total) for token in done.token_ids]
    return expected, _near(expected, done.logprobs), done.approximate


def _alignment(llm: LLM, probe: Probe) -> _Comparison:
    """Die rolls, whose logprobs stand out, around a split character and inside a stop."""
    script = [probe.token(bytes([byte])) for byte in "~界~a~bc".encode().ljust(PERIOD)]
    request = Request(script, greedy=True, logprobs=0, stop="aAb", max_tokens=12)  # type: ignore[arg-type]
    expected = [math.log(0.4) if token == probe.die else 0.0 for token in script[:8]]
    [done] = _generate(llm, request)
    actual = _near(expected, done.logprobs)
    if actual == expected:
        actual = _near(expected, [p for delta in llm.stream(request) for p in delta.logprobs or ()])
    return expected, actual, done.approximate


def _top_logprobs(llm: LLM, probe: Probe) -> _Comparison:
    [done] = _generate(llm, _roll(probe, max_tokens=2, logprobs=3))
    expected = [x for token, p in list(probe.faces.items())[:3] for x in (token, math.log(p))] * 2
    actual = [x for row in done.top_logprobs or () for pair in row.items() for x in pair]
    return expected, _near(expected, actual), done.approximate


def _prompt_logprobs(llm: LLM, probe: Probe) -> _Comparison:
    prompt = [probe.die] * PERIOD + list(probe.faces)
    [done] = _generate(llm, Request(prompt, max_tokens=1, temperature=0.5, prompt_logprobs=0))
    expected = list(map(math.log, probe.faces.values()))
    return expected, _near(expected, (done.prompt_logprobs or [])[PERIOD - 1 :]), done.approximate


def _seeds(llm: LLM, probe: Probe) -> _Comparison:
    """Two samples of 32 rolls agree by chance once in 10^18 times."""
    first, second = _generate(llm, _roll(probe, n=2, seed=7))
    [neighbour] = _generate(llm, _roll(probe, seed=8))
    [replayed] = _generate(llm, _roll(probe, seed=second.seed))
    actual = {
        "replays": replayed.token_ids == second.token_ids,
        "distinct": len({tuple(each.token_ids) for each in (first, second, neighbour)}) == 3,
    }
    return {"replays": True, "distinct": True}, actual, first.approximate
