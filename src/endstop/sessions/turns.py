"""`TurnTree`: sampled turns, each after the one whose ids begin its prompt.

A turn that goes on from no other is a root. So a fork, an edit and a sub-agent need no special
case, and each path from a root to a leaf is one sequence to train on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from endstop.contract.completion import Completion
from endstop.sessions.settings import recorded_settings

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trajectory:
    """One sequence to train on; docs/formats.md has its fields. Positions count from its start."""

    token_ids: list[int]
    loss_mask: list[int]
    logprobs: list[float] | None
    weight_versions: list[dict[str, Any]]
    turns: list[dict[str, Any]]


@dataclass(frozen=True)
class Turn:
    """One sample, which is positions `start` to `end` of every sequence that holds it."""

    parent: int | None
    start: int
    end: int
    completion: Completion  # without its ids and text
    settings: dict[str, Any]
    response_id: str | None = None

    @classmethod
    def of(cls, completion: Completion, parent: int | None, response_id: str | None = None) -> Self:
        start = len(completion.prompt_token_ids)
        extra = {"weight_versions": completion.weight_versions, "inserted": completion.inserted}
        no_ids: dict[str, Any] = {"text": "", "token_ids": [], "prompt_token_ids": []}
        record = replace(completion, **no_ids, extra=extra, params=None)
        settings = recorded_settings(completion)
        return cls(parent, start, start + len(completion.token_ids), record, settings, response_id)


def goes_on_from(prompt: Sequence[int], sequence: Sequence[int]) -> bool:
    """The one condition for a turn to have a parent."""
    return list(prompt[: len(sequence)]) == sequence


class TurnTree:
    """Turns by number, in the order in which they were sampled, and the ids of each leaf."""

    def __init__(self) -> None:
        self.turns: dict[int, Turn] = {}
        self.leaves: dict[int, Sequence[int]] = {}

    def add(self, turn: Turn, sequence: Sequence[int]) -> int:
        """`sequence` is its prompt and its output."""
        number = len(self.turns)
        self.turns[number], self.leaves[number] = turn, sequence
        if turn.parent is not None:
            self.leaves.pop(turn.parent, None)
        return number

    def trajectories(self) -> list[Trajectory]:
        """One for each leaf. A turn that several share is in the loss of the newest."""
        counted: set[int] = set()
        newest_first = [self._trajectory(leaf, counted) for leaf in reversed(self.leaves)]
        return newest_first[::-1]

    def _path(self, number: int | None) -> Iterator[int]:
        while number is not None:
            yield number
            number = self.turns[number].parent

    def _trajectory(self, leaf: int, counted: set[int]) -> Trajectory:
        token_ids, path = list(self.leaves[leaf]), [*self._path(leaf)][::-1]
        loss_mask, logprobs = [0] * len(token_ids), [0.0] * len(token_ids)
        versions, turns = [], []
        for number in path:
            turn, in_loss = self.turns[number], number not in counted
            start, end, done = turn.start, turn.end, turn.completion
            if in_loss:
                loss_mask[start:end] = [1] * (end - start)
                logprobs[start:end] = done.logprobs or logprobs[start:end]
                for position in done.inserted:
                    loss_mask[start + position] = 0
            versions += [
                each | {"start": start + each["start"], "end": start + each["end"]}
                for each in done.weight_versions
            ]
            turns.append(_described(turn, in_loss))
        counted.update(path)
        has_logprobs = all(self.turns[number].completion.logprobs is not None for number in path)
        return Trajectory(token_ids, loss_mask, logprobs if has_logprobs else None, versions, turns)


def _described(turn: Turn, in_loss: bool) -> dict[str, Any]:
    done = turn.completion
    return {
        "start": turn.start,
        "end": turn.end,
        "in_loss": in_loss,
        "finish_reason": done.finish_reason,
        "stop_reason": done.stop_reason,
        "settings": turn.settings,
        "logprobs_mode": done.logprobs_mode,
        "approximate": done.approximate,
        "seed": done.seed,
        "response_id": turn.response_id,
        "index": done.index,
    }
