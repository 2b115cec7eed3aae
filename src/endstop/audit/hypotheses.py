"""`Sampling`: a temperature and filters, and the search for those that explain a file best."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from endstop.contract.params import FILTERS, SamplingParams


class Sampling(NamedTuple):
    """The settings that the audit fits. A temperature of 0 is greedy, and a `top_k` of 0 is off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @staticmethod
    def of(params: SamplingParams) -> "Sampling":
        return Sampling(params.temperature, params.top_k or 0, params.top_p, params.min_p)

    @property
    def unfiltered(self) -> "Sampling":
        return Sampling(self.temperature)

    def with_value(self, name: str, value: Any) -> "Sampling":
        return self._replace(**{name: value})

    def changes_from(self, other: "Sampling") -> dict[str, float]:
        return {k: v for k, v in self._asdict().items() if v != getattr(other, k)}


GREEDY = Sampling(0.0)


def _steps(first: float, last: float, step: float) -> list[float]:
    return [round(first + step * i, 4) for i in range(round((last - first) / step) + 1)]


# The values that people set are tried first, and take less evidence than those between them.
_USUAL: dict[str, Sequence[float]] = {
    "temperature": [0.05, *_steps(0.1, 1.6, 0.1), 1.8, 2.0, 2.5, 3.0, 4.0],
    "top_k": [0, 2, 3, 5, 8, 10, 15, 20, 30, 40, 50, 64, 100, 200, 500, 1000],
    "top_p": [0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 1.0],
    "min_p": [0.0, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5],
}
_FINE: dict[str, Sequence[float]] = {
    "temperature": _steps(0.05, 2, 0.01) + _steps(2.05, 4, 0.05),
    "top_k": [*range(2, 65), *range(70, 200, 10), 128, 256, *range(250, 1000, 50), 512, 1024, 2048],
    "top_p": [*_steps(0.1, 0.99, 0.01), 0.995, 0.998],
    "min_p": [0.0002, 0.0005, *_steps(0.001, 0.009, 0.001), *_steps(0.01, 0.7, 0.01)],
}
# Each list has this share of the prior, so all the hypotheses together have (1 + 2/12)^4 - 1 < 1.
_SHARE_OF_A_LIST = 1 / 12
_LEAST_TEMPERATURE_CHANGE = 0.015  # relative; rounding can pass for less
_PROMISING = 3.0  # nats that one change must gain for others to be tried beside it


def prior_cost(sampling: Sampling, claimed: Sampling) -> float:
    """Minus the log of a hypothesis's prior. Paying it makes up for trying so many."""
    return sum(
        math.log(len(_USUAL[name] if value in _USUAL[name] else _FINE[name]) / _SHARE_OF_A_LIST)
        for name, value in sampling.changes_from(claimed).items()
    )


def best_sampling(
    log_likelihood: Callable[[Sampling], float],
    claimed: Sampling,
    names: Sequence[str] = ("temperature", *FILTERS),
    starts: Iterable[Sampling] = (),
    is_precise: bool = False,
) -> Sampling:
    """Coordinate ascent on the likelihood less the prior cost, from each promising change.

    With `is_precise`, it fits the temperature to three decimals.
    """
    likelihood = cache(log_likelihood)

    def posterior(sampling: Sampling) -> float:
        return likelihood(sampling) - prior_cost(sampling, claimed)

    def along(start: Sampling, name: str) -> list[Sampling]:
        if not start.temperature and name != "temperature":
            return [start]
        usual = _USUAL[name]
        best = max(usual, key=lambda value: likelihood(start.with_value(name, value)))
        low = max((each for each in usual if each < best), default=0)
        high = min((each for each in usual if each > best), default=math.inf)
        values = [*usual, *(each for each in _FINE[name] if low < each < high)]
        if name == "temperature":
            if is_precise:
                best = max(values, key=lambda value: likelihood(start.with_value(name, value)))
                values += _steps(best - 0.005, best + 0.005, 0.001)
            least = _LEAST_TEMPERATURE_CHANGE * claimed.temperature
            values = [each for each in values if abs(each - claimed.temperature) > least]
        return [start.with_value(name, value) for value in values]

    def climb(sampling: Sampling) -> Sampling:
        while True:
            before = sampling
            for name in names:
                undone = sampling.with_value(name, getattr(claimed, name))
                sampling = max([sampling, undone, *along(sampling, name)], key=posterior)
            if sampling == before:
                return sampling

    firsts = [max(along(claimed, name), key=likelihood) for name in names] + list(starts)
    promising = [each for each in firsts if likelihood(each) > likelihood(claimed) + _PROMISING]
    return max([claimed, *map(climb, promising)], key=posterior)
