"""Turns a pattern, which searches, into conditions on the whole string."""

from collections.abc import Iterator
from typing import NamedTuple

from endstop.grammar.json_schema.patterns import (
    ANYTHING,
    EMPTY,
    Assertion,
    Choice,
    Node,
    Pattern,
    Repeat,
    Sequence,
)


class Condition(NamedTuple):
    """The tree matches the whole string or, if `negated`, does not."""

    keyword: str
    tree: Node
    negated: bool = False


def conditions(pattern: Pattern, keyword: str) -> Iterator[Condition]:
    """The first is the pattern itself. Lookaheads just after a `^` are conditions of their own."""
    tree = pattern.tree
    lookaheads = []
    if isinstance(tree, Sequence) and tree.items[:1] == (Assertion("^"),):
        start, *rest = tree.items
        while rest and isinstance(first := rest[0], Assertion) and first.kind in ("(?=", "(?!"):
            ahead = searched(Sequence((start, first.item or EMPTY)))
            if has_assertions(ahead):
                break
            lookaheads.append(Condition(keyword, ahead, negated=first.kind == "(?!"))
            del rest[0]
        tree = Sequence((start, *rest))
    yield Condition(keyword, searched(tree) if pattern.is_anchored else tree)
    yield from lookaheads


def searched(tree: Node) -> Node:
    """The strings in which a search finds the tree: an end with no anchor is open."""
    return _open(_open(tree, "^"), "$")


def has_assertions(node: Node, kind: str | None = None) -> bool:
    """No automaton enforces the assertions that are left in a tree."""
    match node:
        case Sequence(items) | Choice(items):
            return any(has_assertions(item, kind) for item in items)
        case Repeat(item, _, _):
            return has_assertions(item, kind)
    return isinstance(node, Assertion) and kind in (None, node.kind)


def _open(node: Node, anchor: str) -> Node:
    at_start = anchor == "^"
    if has_assertions(node, anchor):
        match node:
            case Assertion():
                return EMPTY
            case Choice(items):
                return Choice(tuple(_open(item, anchor) for item in items))
            case Repeat(item, 0, 1):
                return _open(Choice((item, EMPTY)), anchor)
            case Sequence(items) if at_start:
                return Sequence((_open(items[0], anchor), *items[1:]))
            case Sequence(items):
                return Sequence((*items[:-1], _open(items[-1], anchor)))
    return Sequence((ANYTHING, node) if at_start else (node, ANYTHING))
