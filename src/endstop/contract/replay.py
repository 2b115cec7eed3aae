"""Replay data: what a trainer needs, beside the ids, to compute the sampler's own logprobs."""

import base64
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from endstop.contract.limits import MAX_KEPT_IDS

# One token's, ascending. It is empty if nothing was cut, and `None` if it is not known.
KeptSet = Sequence[int] | None
Experts = NDArray[np.int16]
UNKNOWN_EXPERT = -1
_Ids = TypeVar("_Ids", bound=Sized)


def as_kept_set(token_ids: _Ids, vocab_size: int) -> _Ids | tuple[()] | None:
    if len(token_ids) >= vocab_size:
        return ()
    return token_ids if len(token_ids) <= MAX_KEPT_IDS else None


class KeptSets(NamedTuple):
    """Flat ids, and how many of them belong to each token. A count of 0 means no set."""

    ids: list[int]
    counts: list[int]

    @classmethod
    def of(cls, sets: Iterable[KeptSet]) -> Self:
        known = [each or () for each in sets]
        return cls(list(chain.from_iterable(known)), list(map(len, known)))

    def split(self) -> list[list[int]]:
        """One list for each token."""
        ids = iter(self.ids)
        return [list(islice(ids, count)) for count in self.counts]


@dataclass(frozen=True, eq=False)
class ExpertRows:
    """The routed experts of a sequence's positions from `start` on: [positions, layers, top_k]."""

    start: int
    experts: Experts

    @property
    def end(self) -> int:
        return self.start + len(self.experts)

    @classmethod
    def runs(cls, start: int, column: Sequence[Experts | None]) -> Iterator[Self]:
        """The stretches of a token column that have rows."""
        for is_known, group in groupby(column, key=lambda row: row is not None):
            rows = list(group)
            if is_known:
                yield cls(start, np.array(rows))
            start += len(rows)

    @classmethod
    def joined(cls, parts: Sequence["ExpertRows"], start: int, end: int) -> Self:
        """Positions `start` to `end`. Where parts overlap, the first that knows a row wins."""
        experts = np.full((end - start, *parts[0].experts.shape[1:]), UNKNOWN_EXPERT, np.int16)
        for part in parts:
            low, high = max(start, part.start), min(end, part.end)
            if low < high:
                place = experts[low - start : high - start]
                unknown = (place == UNKNOWN_EXPERT).all((1, 2))
                place[unknown] = part.experts[low - part.start : high - part.start][unknown]
        return cls(start, experts)

    def to_dict(self) -> dict[str, Any]:
        """As docs/formats.md describes it."""
        data = base64.b64encode(self.experts.astype("<i2").tobytes()).decode()
        return {"data": data, "dtype": "int16", "shape": [*self.experts.shape], "start": self.start}

    @classmethod
    def stored_in(cls, extra: Mapping[str, Any]) -> Self | None:
        if not (stored := replay_data_in(extra).get("routed_experts")):
            return None
        experts = np.frombuffer(base64.b64decode(stored["data"]), "<i2")
        return cls(stored["start"], experts.reshape(stored["shape"]))


def replay_data_in(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Of a completion's `extra`. An engine may put its own encoding of experts there unasked."""
    names = ("kept_sets", "routed_experts")
    return {name: extra[name] for name in names if isinstance(extra.get(name), Mapping)}
