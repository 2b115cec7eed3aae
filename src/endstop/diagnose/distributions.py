"""Sampling cases. After the probe's *die* token, the next has a known distribution."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from endstop.diagnose.probe import DIE_FACES

FALSE_ALARM_RATE = 1e-7  # for each case, so that all together stay under one in a million
_CHANCES = list(DIE_FACES.values())


@dataclass(frozen=True)
class Distribution:
    """Settings, and the distribution that they must give."""

    group: str
    name: str
    settings: Mapping[str, Any]
    weights: Sequence[float]  # of the die's faces, likeliest first

    @property
    def chances(self) -> list[float]:
        weights = [*self.weights, *[0] * (len(_CHANCES) - len(self.weights))]
        return [weight / sum(weights) for weight in weights]

    def fits(self, faces: Sequence[int | None]) -> bool:
        """Whether these draws could come from it. `None` is a token that is no face.

        By Chernoff's bound, a face's count is this far out less often than `exp(-n KL)` on each
        side. No approximation is involved, so the false-alarm rate is a true bound.
        """
        counts, draws = Counter(faces), len(faces)
        limit = math.log(2 * len(_CHANCES) / FALSE_ALARM_RATE)
        return None not in counts and all(
            draws * _divergence(counts[face] / draws, chance) < limit
            for face, chance in enumerate(self.chances)
        )


def _divergence(seen: float, chance: float) -> float:
    pairs = [(seen, chance), (1 - seen, 1 - chance)]
    return sum(p * math.log(p / q) if q else math.inf for p, q in pairs if p)


_SQUARED = [chance**2 for chance in _CHANCES]
DISTRIBUTIONS = [
    Distribution("hidden defaults", "no settings", {}, _CHANCES),
    Distribution("filters", "temperature", {"temperature": 0.5}, _SQUARED),
    Distribution("filters", "top_k", {"top_k": 2}, _CHANCES[:2]),
    Distribution("filters", "top_p", {"top_p": 0.7}, _CHANCES[:3]),
    Distribution("filters", "min_p", {"min_p": 0.4}, _CHANCES[:3]),
    # Top-k leaves 0.85, of which two faces hold 0.76. Of the whole they hold only 0.65.
    Distribution("filter order", "top_k before top_p", {"top_k": 3, "top_p": 0.7}, _CHANCES[:2]),
    Distribution(
        "filter order", "temperature before top_p", {"temperature": 0.5, "top_p": 0.7}, _SQUARED[:2]
    ),
    Distribution("filter order", "top_p before min_p", {"top_p": 0.7, "min_p": 0.4}, _CHANCES[:3]),
]
