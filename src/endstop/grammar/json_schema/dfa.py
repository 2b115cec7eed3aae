"""Deterministic automata over characters. With them, one string can obey several keywords."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from endstop.grammar.json_schema.cpu_budget import check_budget
from endstop.grammar.json_schema.patterns import Character, Choice, Node, Repeat, Sequence
from endstop.grammar.rules import Ranges, joined

MAX_STATES = 4096
_MAX_STEPS = 128 * MAX_STATES  # where states have many edges, or stand for many places in a pattern

_State = TypeVar("_State", bound=Hashable)


class TooLargeError(Exception):
    """The automaton would pass `MAX_STATES`."""


@dataclass(frozen=True)
class Dfa:
    """State 0 is the start. Every state can reach an end, so one that accepts nothing has none."""

    edges: list[list[tuple[int, int, int]]]  # by state: low, high and target, in order
    accepting: list[bool]

    def targets(self, state: int) -> dict[int, Ranges]:
        found: dict[int, list[tuple[int, int]]] = {}
        for low, high, target in self.edges[state]:
            found.setdefault(target, []).append((low, high))
        return {target: joined(ranges) for target, ranges in found.items()}


def explore(
    start: _State,
    moves: Callable[[_State], Iterable[tuple[int, int, _State]]],
    accepts: Callable[[_State], bool],
) -> Dfa:
    """The automaton of all that `moves` reaches from `start`."""
    states, numbers, steps = [start], {start: 0}, 0
    edges: list[list[tuple[int, int, int]]] = []
    for state in states:
        check_budget()
        edges.append([])
        for low, high, target in moves(state):
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            edges[-1].append((low, high, numbers[target]))
        steps += len(edges[-1])
        if len(states) > MAX_STATES or steps > _MAX_STEPS:
            raise TooLargeError
    return _without_dead_ends(edges, [accepts(state) for state in states])


def _without_dead_ends(edges: list[list[tuple[int, int, int]]], accepting: list[bool]) -> Dfa:
    sources: list[set[int]] = [set() for _ in edges]
    for state, row in enumerate(edges):
        check_budget()
        for _, _, target in row:
            sources[target].add(state)
    pending = [state for state, accepts in enumerate(accepting) if accepts]
    alive = set(pending)
    while pending:
        found = sources[pending.pop()] - alive
        alive |= found
        pending += found
    numbers = {state: number for number, state in enumerate(sorted(alive))}
    return Dfa(
        [[(low, high, numbers[to]) for low, high, to in edges[s] if to in alive] for s in numbers],
        [accepting[state] for state in numbers],
    )


def intersect(first: Dfa, second: Dfa, negated: bool = False) -> Dfa:
    """What `first` accepts and `second` does too, or, if `negated`, does not."""
    if not first.edges or not second.edges:
        return first if negated or not first.edges else second

    def moves(pair: tuple[int, int]) -> Iterator[tuple[int, int, tuple[int, int]]]:
        others = second.edges[pair[1]] if pair[1] >= 0 else []  # -1: `second` has given up
        for low, high, target in first.edges[pair[0]]:
            at = bisect_left(others, low, key=lambda edge: edge[1])
            while low <= high:
                start, end, other = others[at] if at < len(others) else (high + 1, high, -1)
                if negated and start > low:
                    yield low, min(high, start - 1), (target, -1)
                if start <= high:
                    yield max(low, start), min(high, end), (target, other)
                low, at = end + 1, at + 1

    def accepts(pair: tuple[int, int]) -> bool:
        return first.accepting[pair[0]] and (pair[1] >= 0 and second.accepting[pair[1]]) != negated

    return explore((0, 0), moves, accepts)


def with_length(automaton: Dfa, least: int, most: int | None) -> Dfa:
    if not automaton.edges or (not least and most is None):
        return automaton

    def moves(pair: tuple[int, int]) -> list[tuple[int, int, tuple[int, int]]]:
        state, length = pair
        longer = min(length + 1, least) if most is None else length + 1
        edges = [] if length == most else automaton.edges[state]
        return [(low, high, (target, longer)) for low, high, target in edges]

    return explore((0, 0), moves, lambda pair: automaton.accepting[pair[0]] and pair[1] >= least)


def of_tree(tree: Node) -> Dfa:
    """The strings that the tree matches whole. Its assertions are taken to hold."""
    places = _Places()
    start = places.closure(frozenset([places.before(tree, _Places.END)]))
    return explore(start, places.moves, lambda state: _Places.END in state)


class _Places:
    """Thompson's construction. A place reads one character, or else leads on to others."""

    END = 0

    def __init__(self) -> None:
        self._reads: list[Ranges | None] = [()]
        self._next: list[list[int]] = [[]]
        self._closures: dict[frozenset[int], frozenset[int]] = {}
        self._twins: dict[int, list[tuple[int, ...]]] = {}
        self._steps = 0

    def before(self, node: Node, after: int) -> int:
        """The place from which `node` leads to `after`."""
        self._spend(4)
        match node:
            case Character(ranges):
                return self._add(ranges, [after])
            case Choice(items):
                return self._add(None, [self.before(item, after) for item in items])
            case Sequence(items):
                for item in reversed(items):
                    after = self.before(item, after)
            case Repeat(item, least, most):
                if (least if most is None else most) > MAX_STATES:
                    raise TooLargeError
                end = after
                if most is None:
                    after = self._add(None, [end])
                    self._next[after].append(self.before(item, after))
                repeat = len(self._reads)
                for _ in range((most or least) - least):
                    after = self._add(None, [self._copy(item, after, repeat), end])
                for count in range(least):
                    is_last = count == 0 and most != least
                    after = self._copy(item, after, repeat) if is_last else self.before(item, after)
        return after

    def _copy(self, item: Node, after: int, repeat: int) -> int:
        """One of a repeat's copies after which it may end."""
        first = len(self._reads)
        start = self.before(item, after)
        for place in range(first, len(self._reads)):
            self._twins.setdefault(place, []).append((repeat, id(item), place - first))
        return start

    def _without_twins(self, places: Iterable[int]) -> Iterator[int]:
        """Of one place in several copies, the earliest copy can do all that the others can.

        Without this, `(\\w+\\s?){1,200}` would have a state for each range of counts.
        """
        seen: set[tuple[int, ...]] = set()
        for place in sorted(places, reverse=True):  # earlier copies are built later
            twins = self._twins.get(place, ())
            if seen.isdisjoint(twins):
                yield place
            seen.update(twins)

    def closure(self, places: frozenset[int]) -> frozenset[int]:
        if places not in self._closures:
            seen, pending = set(places), list(places)
            while pending:
                if self._reads[place := pending.pop()] is None:
                    pending += (each for each in self._next[place] if each not in seen)
                    seen.update(self._next[place])
            self._spend(len(seen))
            reading = (place for place in seen if self._reads[place] is not None)
            self._closures[places] = frozenset(self._without_twins(reading))
        return self._closures[places]

    def moves(self, state: frozenset[int]) -> Iterator[tuple[int, int, frozenset[int]]]:
        changes: dict[int, set[int]] = {}  # the places that start or stop reading at a character
        for place in state:
            for low, high in self._reads[place] or ():
                changes.setdefault(low, set()).add(place)
                changes.setdefault(high + 1, set()).add(place)
        reading: set[int] = set()
        bounds = sorted(changes)
        for low, following in pairwise(bounds):
            reading ^= changes[low]
            if reading:
                self._spend(len(reading))
                targets = frozenset(self._next[place][0] for place in reading)
                yield low, following - 1, self.closure(targets)

    def _add(self, reads: Ranges | None, following: list[int]) -> int:
        self._reads.append(reads)
        self._next.append(following)
        return len(self._reads) - 1

    def _spend(self, steps: int) -> None:
        check_budget()
        self._steps += steps
        if self._steps > 4 * _MAX_STEPS:
            raise TooLargeError
