"""Runs the contract suite on a subject."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Literal

from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EndstopError, EngineUnavailableError, RefusedError
from endstop.diagnose.case import Case, LeftOutError, Staged, Trial
from endstop.diagnose.cases import CASES, DERENDERED
from endstop.diagnose.distributions import DISTRIBUTIONS, Distribution
from endstop.diagnose.probe import DIE_FACES, PERIOD, Probe, is_probe
from endstop.diagnose.subject import Answer, Subject, ThroughEndstop
from endstop.llm import LLM

# "refused" and "approximate" are differences that were declared. "differs" is a silent one.
Status = Literal["same", "refused", "approximate", "differs", "left out"]

_ROLLS = 16  # requests of PERIOD draws each
_LOGPROB_TOLERANCE = 0.02  # bfloat16 stays inside it, and the modes lie 0.09 or more apart
_MODES = ("raw", "tempered", "processed")
_BESIDE_UNLIKELY = "top logprobs beside an unlikely token"
_REPLAY, _UNSEEDED = "a seed replays its sample", "unseeded requests share no sample"
# Groups and cases for which a token route has code of its own, in the engine and in a router. None
# has `n`: vLLM 0.25's route loses some choices by timing, which would make a coin toss of a case.
_ON_BOTH_ROUTES = {
    *("bans and penalties", "filters", "top logprobs", _BESIDE_UNLIKELY, _REPLAY, _UNSEEDED)
}
_NEEDS_THE_PROBE = "it needs a server with the probe checkpoint"
_FACES = [face.decode() for face in DIE_FACES]
_CHANCES = dict(zip(_FACES, DIE_FACES.values(), strict=True))


@dataclass(frozen=True)
class Finding:
    """The result of one case on one subject."""

    group: str
    name: str
    status: Status
    expected: str = ""
    actual: str = ""
    curl: str = ""


_Comparison = tuple[object, object]  # what was expected, and what came


def run_suite(
    subject: Subject | LLM, learned: dict[str, Trial] | None = None, only: str | None = None
) -> Iterator[Finding]:
    """`learned` holds what can be run if the model is not the probe. `only` names one group."""
    asked: Any = subject if hasattr(subject, "ask") else ThroughEndstop(subject)
    by_tokens = asked.by_token_route() if hasattr(asked, "by_token_route") else None
    for group, name, compare in _comparisons(asked.checkpoint, learned or {}):
        if only not in (None, group):
            continue
        finding = _judge(asked, group, name, compare)
        if by_tokens and finding.status == "same" and {group, name} & _ON_BOTH_ROUTES:
            second = _judge(by_tokens, group, name, compare)
            if second.status not in ("same", "left out"):
                finding = replace(second, actual=f"on the token route: {second.actual}")
        yield finding


def _comparisons(
    checkpoint: Checkpoint, learned: dict[str, Trial]
) -> Iterator[tuple[str, str, Callable[..., _Comparison]]]:
    probe = Probe(checkpoint) if is_probe(checkpoint) else None

    def trial_of(case: Case) -> Trial:
        if probe:
            return Staged(case, probe).trial
        if case.name not in learned:
            raise LeftOutError(_NEEDS_THE_PROBE)
        return learned[case.name]

    def on_the_probe(compare: Callable[..., _Comparison], *arguments: Any) -> Callable[..., Any]:
        def run(asked: Subject) -> _Comparison:
            if probe is None:
                raise LeftOutError(_NEEDS_THE_PROBE)
            return compare(asked, probe, *arguments)

        return run

    for case in CASES:
        yield (case.group, case.name, lambda asked, c=case: _scripted(asked, trial_of(c), c.group))
    for name, (case, streamed) in DERENDERED.items():
        yield ("derender", name, lambda a, c=case, s=streamed: _derendered(a, trial_of(c), s))
    for each in DISTRIBUTIONS:
        yield (each.group, each.name, on_the_probe(_distribution, each))
    for mode in _MODES:
        yield ("logprobs", f"{mode} logprobs", on_the_probe(_logprobs, mode))
    yield ("logprobs", "logprobs line up with ids", on_the_probe(_alignment))
    yield ("logprobs", "top logprobs", on_the_probe(_top_logprobs))
    yield ("logprobs", _BESIDE_UNLIKELY, on_the_probe(_top_logprobs_beside_unlikely))
    yield ("logprobs", "prompt logprobs", on_the_probe(_prompt_logprobs))
    yield ("seeds", _REPLAY, on_the_probe(_replay))
    yield ("seeds", "neighbouring seeds share no sample", on_the_probe(_neighbours))
    yield ("seeds", _UNSEEDED, on_the_probe(_unseeded, 4, {}))
    yield ("seeds", "an unseeded group has no equal samples", on_the_probe(_unseeded, 1, {"n": 4}))


def _judge(subject: Subject, group: str, name: str, compare: Callable[..., _Comparison]) -> Finding:
    subject.approximate, subject.curl = [], ""
    try:
        expected, actual = compare(subject)
    except LeftOutError as error:
        return Finding(group, name, "left out", actual=str(error))
    except EndstopError as error:
        if isinstance(error, EngineUnavailableError) and error.status is None:
            # No answer says nothing about the case, and each later one would wait as long.
            raise EngineUnavailableError(f"The check stopped at {name!r}: {error}") from None
        return Finding(group, name, "refused", "a result", str(error), subject.curl)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        return Finding(group, name, "differs", "OpenAI's layout", repr(error), subject.curl)
    if expected == actual:
        return Finding(group, name, "same")
    status: Status = "approximate" if subject.approximate else "differs"
    return Finding(group, name, status, str(expected), str(actual), subject.curl)


def _scripted(subject: Subject, trial: Trial, group: str) -> _Comparison:
    def both(answer: Answer, how: str) -> _Comparison:
        expected = trial.expected
        ids = expected.token_ids
        # Only what both sides know is compared.
        parts: list[tuple[str, object, object]] = [("text", expected.text, answer.text)]
        parts.append(("finish reason", expected.finish_reason, answer.finish_reason))
        if ids and answer.token_count is not None:
            parts.append(("tokens", len(ids), answer.token_count))
        if ids and answer.token_ids is not None:
            parts.append(("ids", ids, answer.token_ids))
        if subject.tells_stop_reason:
            parts.append(("stop reason", expected.stop_reason, answer.stop_reason))
        first, second = (", ".join(f"{p[0]} {p[side]!r}" for p in parts) for side in (1, 2))
        return how + first, how + second

    expected, actual = both(subject.ask(trial.prompt, trial.settings)[0], "")
    if expected != actual:
        return expected, actual
    try:
        return both(subject.ask_streamed(trial.prompt, trial.settings), "streamed: ")
    except (RefusedError, LeftOutError):
        if group == "streaming":
            raise
        return expected, actual  # a server that cannot stream is reported once, not in every case


def _derendered(subject: Subject, trial: Trial, streamed: bool) -> _Comparison:
    return repr(trial.expected.text), repr(subject.derender(trial, streamed))


def _roll(subject: Subject, probe: Probe, repeats: int = 1, **settings: Any) -> list[Answer]:
    return subject.ask([probe.die] * PERIOD, {"max_tokens": PERIOD, **settings}, repeats)


def _is_near(expected: list[float], actual: list[Any] | None) -> bool:
    if actual is None or len(actual) != len(expected) or None in actual:
        return False
    return all(abs(a - b) < _LOGPROB_TOLERANCE for a, b in zip(expected, actual, strict=True))


def _compared(expected: list[float], actual: list[Any] | None) -> _Comparison:
    shown = [[each and round(each, 3) for each in values or ()] for values in (expected, actual)]
    return shown[0], shown[0] if _is_near(expected, actual) else shown[1]


def _distribution(subject: Subject, probe: Probe, case: Distribution) -> _Comparison:
    # A case about one filter spells out the others, so that hidden defaults cannot cloud it.
    neutral = {"temperature": 1, "top_p": 1} if case.settings else {}
    rolls = _roll(subject, probe, _ROLLS, **neutral | dict(case.settings))
    letters = "".join(each.text for each in rolls)
    faces = [_FACES.index(letter) if letter in _FACES else None for letter in letters] or [None]
    expected = {face: round(chance, 2) for face, chance in zip(_FACES, case.chances, strict=True)}
    seen = {face: round(letters.count(face) / len(faces), 2) for face in _FACES}
    return expected, expected if case.fits(faces) else seen


def _logprobs(subject: Subject, probe: Probe, mode: str) -> _Comparison:
    settings = {"max_tokens": 6, "temperature": 0.5, "top_k": 2, "logprobs": 0}
    [answer] = _roll(subject, probe, 1, logprobs_mode=mode, **settings)

    def logprobs_in(mode: str) -> list[float]:
        weights = {face: p if mode == "raw" else p**2 for face, p in _CHANCES.items()}
        total = sum(list(weights.values())[: 2 if mode == "processed" else None])
        return [math.log(weights.get(letter, 1e-99) / total) for letter in answer.text]

    given = next((each for each in _MODES if _is_near(logprobs_in(each), answer.logprobs)), None)
    return f"{mode} logprobs", f"{given} logprobs" if given else answer.logprobs


def _alignment(subject: Subject, probe: Probe) -> _Comparison:
    """Die rolls, whose logprobs stand out, around a split character and inside a stop."""
    script = [probe.token(bytes([byte])) for byte in "~界~a~bc".encode().ljust(PERIOD, b"-")]
    if None in script:
        raise LeftOutError("the tokenizer has no token for each byte")
    prompt = [token for token in script if token is not None]
    settings = {"temperature": 0, "logprobs": 0, "stop": ["aAb"], "max_tokens": 12}
    logprobs = [math.log(0.4) if token == probe.die else 0.0 for token in prompt[:8]]
    expected, actual = _compared(logprobs, subject.ask(prompt, settings)[0].logprobs)
    if expected != actual:
        return expected, actual
    try:
        return _compared(logprobs, subject.ask_streamed(prompt, settings).logprobs)
    except LeftOutError:
        return expected, actual


def _top_logprobs(subject: Subject, probe: Probe) -> _Comparison:
    [answer] = _roll(subject, probe, max_tokens=2, temperature=0, logprobs=3)
    best = list(zip(probe.faces, _FACES, strict=True))[:3]
    rows = answer.top_logprobs or ()
    actual = [row.get(token, row.get(face)) for row in rows for token, face in best]
    return _compared([math.log(_CHANCES[face]) for _, face in best] * 2, actual)


def _top_logprobs_beside_unlikely(subject: Subject, probe: Probe) -> _Comparison:
    """64 rolls all fall on the two likeliest faces once in 10^12 times."""
    best = dict(list(zip(probe.faces, _FACES, strict=True))[:2])
    expected = [math.log(_CHANCES[face]) for face in best.values()]
    for answer in _roll(subject, probe, 2, temperature=1, top_p=1, logprobs=2):
        for letter, row in zip(answer.text, answer.top_logprobs or repeat({}), strict=False):
            actual = [row.get(token, row.get(face)) for token, face in best.items()]
            if not _is_near(expected, actual):
                wanted, given = _compared(expected, actual)
                return f"{wanted} for A and B", f"{given} where {letter} was sampled"
    return expected, expected


def _prompt_logprobs(subject: Subject, probe: Probe) -> _Comparison:
    settings = {"max_tokens": 1, "temperature": 0.5, "prompt_logprobs": 0}
    [answer] = subject.ask([probe.die] * PERIOD + list(probe.faces), settings)
    of_the_faces = (answer.prompt_logprobs or [])[PERIOD - 1 :]
    return _compared(list(map(math.log, _CHANCES.values())), of_the_faces)


def _replay(subject: Subject, probe: Probe) -> _Comparison:
    [first] = _roll(subject, probe, temperature=1, seed=7)
    [again] = _roll(subject, probe, temperature=1, seed=7 if first.seed is None else first.seed)
    return first.text, again.text


def _neighbours(subject: Subject, probe: Probe) -> _Comparison:
    """Two samples of 32 rolls agree by chance once in 10^18 times."""
    samples = _roll(subject, probe, temperature=1, seed=8)
    samples += _roll(subject, probe, temperature=1, seed=7, n=2)
    return "3 distinct samples", f"{len({each.text for each in samples})} distinct samples"


def _unseeded(subject: Subject, probe: Probe, repeats: int, group: dict[str, int]) -> _Comparison:
    samples = _roll(subject, probe, repeats, temperature=1, **group)
    return "4 distinct samples", f"{len({each.text for each in samples})} distinct samples"
