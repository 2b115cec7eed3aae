"""An Earley parser over bytes, in which equal situations are one object.

An *item* is a node of the network, the progress made inside that node, and the `Items` to go on
with when its rule ends. Nothing in it says where in the text it began. So the many ways to cut a
text into `(\\w+\\s?){1,200}` fall together, where a plain Earley parser keeps an item for each.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from endstop.grammar.budget import TokenBudget
from endstop.grammar.network import END, Byte, Call, Fork, Network, Token, Words

# Progress is a `Call`'s count, or the slice of `Words` still in play and the bytes read of them.
# Until a byte's calls are all known, a rule that was just called stands for its callers.
Item = tuple[int, Any, Any]
_ACCEPT = -1  # the node after root


class Items:
    """A set of items: the parser's state, or the callers of a rule."""

    __slots__ = ("is_in_cycle", "items")

    def __init__(self, items: frozenset[Item] = frozenset()) -> None:
        self.items = items
        self.is_in_cycle = False  # a left-recursive rule is among its own callers


@dataclass(slots=True)
class Moves:
    """Where a state leads."""

    is_complete: bool
    by_bytes: list[tuple[int, Items]]  # a bit for each byte that leads there
    by_token: list[tuple[frozenset[int], Item]]


class Parser:
    """Works out states' moves. `size` counts the items that it remembers."""

    def __init__(self, network: Network) -> None:
        self._nodes, self._may_be_empty = network.nodes, network.may_be_empty
        self._known: dict[frozenset[Item], Items] = {}
        self._unions: dict[frozenset[Items], Items] = {}
        self.size = 0
        self.start = Items(frozenset([(network.root, 0, Items(frozenset([(_ACCEPT, 0, None)])))]))

    def moves(self, state: Items, budget: TokenBudget) -> Moves:
        budget.begin_byte()
        reading, calls, is_complete = self._closure(state, budget)
        callers: dict[int, Items] = {}
        for rule in calls:
            self._callers_of(rule, calls, callers, budget)
        by_mask, by_token = defaultdict(list), []
        for number, progress, parent in reading:
            node, parent = self._nodes[number], callers.get(parent, parent)
            if isinstance(node, Byte):
                by_mask[node.allowed].append((node.then, 0, parent))
            elif isinstance(node, Token):
                by_token.append((node.ids, (node.then, 0, parent)))
            elif isinstance(node, Words):
                for byte, after, further in _next_bytes(node, number, progress):
                    by_mask[1 << byte].append((after, further, parent))
        budget.spend(sum(map(len, by_mask.values())))
        by_bytes = [(mask, self.state(items, budget)) for mask, items in _apart(by_mask, budget)]
        return Moves(is_complete, by_bytes, by_token)

    def state(self, items: Iterable[Item], budget: TokenBudget, new: Items | None = None) -> Items:
        """The one object for these items, once those that add nothing are dropped."""
        parents, count = defaultdict(set), 0
        fewest: dict[tuple[int, Any], int] = {}
        for number, progress, parent in items:
            count += 1
            node = self._nodes[number]
            if progress and isinstance(node, Call) and progress >= node.low:
                # With the minimum met, a lower count can do all that a higher one can.
                if progress <= fewest.setdefault((number, parent), progress):
                    fewest[number, parent] = progress
            else:
                parents[number, progress].add(parent)
        for (number, parent), progress in fewest.items():
            parents[number, progress].add(parent)
        budget.spend(count)
        key = frozenset(
            (number, progress, parent)
            for (number, progress), several in parents.items()
            for parent in (self._united(several, budget) if len(several) > 1 else several)
        )
        new = new or Items()
        new.items = key
        known = self._known.setdefault(key, new)
        self.size += len(key) if known is new else 0
        return known

    def _united(self, parents: set[Items], budget: TokenBudget) -> set[Items]:
        """Items that differ only in their callers become one item with all of those callers."""
        plain = frozenset(each for each in parents if not each.is_in_cycle)
        if len(plain) < 2:
            return parents
        if plain not in self._unions:
            self._unions[plain] = self.state((item for p in plain for item in p.items), budget)
            self.size += len(plain)
        return (parents - plain) | {self._unions[plain]}

    def _closure(
        self, state: Items, budget: TokenBudget
    ) -> tuple[list[Item], dict[int, list[Item]], bool]:
        """The items that read next, the returns of each rule called, and whether root has ended."""
        seen: set[Item] = set()
        calls: dict[int, list[Item]] = {}
        pending, reading, is_complete = list(state.items), [], False
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            number, count, parent = item
            node = self._nodes[number]
            if number == _ACCEPT:
                is_complete = True
            elif number == END:
                if isinstance(parent, Items):  # a call that matches nothing is skipped below
                    pending += parent.items
                    budget.spend(len(parent.items))
            elif isinstance(node, Fork):
                pending += [(way, 0, parent) for way in node.ways]
                budget.spend(len(node.ways))
            elif isinstance(node, Call):
                if count >= node.low or node.rule in self._may_be_empty:
                    pending.append((node.then, 0, parent))
                if node.rule not in calls:
                    calls[node.rule] = []
                    pending.append((node.rule, 0, node.rule))
                after = count + 1 if node.high else min(count + 1, node.low)
                is_last = after == node.high
                calls[node.rule].append(
                    (node.then, 0, parent) if is_last else (number, after, parent)
                )
            else:
                reading.append(item)
        budget.spend(len(seen))
        return reading, calls, is_complete

    def _callers_of(
        self, rule: int, calls: dict[int, list[Item]], done: dict[int, Items], budget: TokenBudget
    ) -> Items:
        if rule in done:
            done[rule].is_in_cycle |= not done[rule].items
            return done[rule]
        new = done[rule] = Items()
        returns: list[Item] = []
        for number, count, parent in calls[rule]:
            if not isinstance(parent, Items):
                parent = self._callers_of(parent, calls, done, budget)
            # A call at a rule's end returns straight to its callers, so right recursion is a loop.
            returns += parent.items if number == END and parent.items else [(number, count, parent)]
        done[rule] = self.state(returns, budget, new)
        return done[rule]


def _next_bytes(node: Words, number: int, progress: Any) -> Iterator[tuple[int, int, Any]]:
    """Each byte that may come next, with the node and the progress after it."""
    words = node.words
    start, stop, read = progress or (0, len(words), 0)
    while start < stop:
        byte = words[start][read]
        end = bisect_right(words, byte, start, stop, key=itemgetter(read))
        if len(words[start]) == read + 1:
            yield byte, node.then, 0
            start += 1
        if start < end:
            yield byte, number, (start, end, read + 1)
        start = end


def _apart(by_mask: dict[int, list[Item]], budget: TokenBudget) -> list[tuple[int, list[Item]]]:
    """Cut overlapping sets of bytes into ones that don't overlap, each with all of its items."""
    masks: list[int] = []
    covered = 0
    for new in by_mask:
        if new & covered:
            masks = [part for old in masks for part in (old & new, old & ~new) if part]
            budget.spend(len(masks))
        masks += [new & ~covered] if new & ~covered else []
        covered |= new
    if masks == list(by_mask):
        return list(by_mask.items())
    budget.spend(sum(len(items) for mask in masks for own, items in by_mask.items() if own & mask))
    return [(m, [i for own, items in by_mask.items() if own & m for i in items]) for m in masks]
