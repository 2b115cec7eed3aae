"""Reads a schema's regular expression, which has the meaning that ECMA-262 gives it."""

import functools
import re
from dataclasses import dataclass
from typing import NoReturn

import regex

from endstop.grammar.json_schema import characters
from endstop.grammar.json_schema.cpu_budget import OverBudgetError, check_budget, seconds_left
from endstop.grammar.rules import LAST_CHARACTER, Ranges, complement, joined

# The `regex` package writes out the repeats that a pattern requires, while it holds the GIL.
_MAX_REQUIRED_LENGTH = 100_000


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Assertion:
    """What matches no character: `^`, `$`, `\\b`, or a lookaround such as `(?=` with its item."""

    kind: str
    item: "Node | None" = None


Node = Character | Sequence | Choice | Repeat | Assertion
EMPTY, ANYTHING = Sequence(()), Repeat(Character(characters.ALL), 0, None)

_LINE_ENDS = characters.of("\n\r\u2028\u2029")
_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": joined(
        (*_LINE_ENDS, (0x2000, 0x200A), *characters.of("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff"))
    ),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8, "a": 7, "e": 27}
_ASSERTIONS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$", r"\b": "b", r"\B": "B"}
_TRANSLATED = {"^": r"\A", "$": r"\Z", "b": r"(?a:\b)", "B": r"(?a:\B)"}


class Pattern:
    """A pattern as a tree for the grammar, and as a search for the validator."""

    def __init__(self, source: str) -> None:
        parser = _Parser(source)
        self.tree = parser.parse()
        self.is_anchored = parser.saw_anchor
        if _required_length(self.tree) > _MAX_REQUIRED_LENGTH:
            parser.fail(f"its repeats add up to over {_MAX_REQUIRED_LENGTH:,} characters")
        try:
            self._compiled = regex.compile("".join(parser.translation), cache_pattern=False)
        except (regex.error, OverflowError) as error:
            parser.fail(str(error).partition(" at position")[0])

    def search(self, text: str) -> bool:
        check_budget()
        try:
            # Only a search that may be long is worth the wait to get the GIL back.
            try:
                return bool(self._compiled.search(text, concurrent=False, timeout=0.005))
            except TimeoutError:
                return bool(self._compiled.search(text, concurrent=True, timeout=seconds_left()))
        except (TimeoutError, MemoryError):
            raise OverBudgetError from None


@functools.lru_cache(maxsize=1024)
def parse_pattern(source: str) -> Pattern:
    return Pattern(source)


def literal(text: str) -> Node:
    return Sequence(tuple(Character(characters.of(each)) for each in text))


def _required_length(node: Node) -> int:
    match node:
        case Sequence(items) | Choice(items):
            return sum(map(_required_length, items))
        case Repeat(item, least, _):
            return max(1, least) * max(1, _required_length(item))
        case Assertion(_, item) if item:
            return _required_length(item)
        case Character(ranges):
            return 1 + len(ranges) // 8
    return 1


class _Parser:
    """Python's spellings `(?P<name>`, `\\A`, `\\Z` and a leading `(?i)` or `(?s)` are taken too."""

    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self.translation: list[str] = []  # the same pattern, for the `regex` package
        self.saw_anchor = False
        flags = self._take(r"\(\?([isu]+)\)")
        self._flags = flags[1] if flags else ""

    def parse(self) -> Node:
        tree = self._choice()
        if self._at < len(self._source):
            self.fail("a ) closes nothing")
        return tree

    def fail(self, why: str) -> NoReturn:
        raise ValueError(f"the pattern {self._source[:80]!r} can't be used: {why}.")

    def _take(self, expected: str) -> re.Match[str] | None:
        found = re.compile(expected, re.DOTALL | re.ASCII).match(self._source, self._at)
        self._at = found.end() if found else self._at
        return found

    def _choice(self) -> Node:
        branches: list[list[Node]] = [[]]
        while not self._take(r"(?=\))|\Z"):
            check_budget()
            if self._take(r"\|"):
                self.translation.append("|")
                branches.append([])
            else:
                branches[-1].append(self._repeated(self._atom()))
        items = tuple(Sequence(tuple(branch)) for branch in branches)
        return Choice(items) if len(items) > 1 else items[0]

    def _repeated(self, item: Node) -> Node:
        found = self._take(r"(?:([*+?])|\{(\d{1,10})(,(\d{0,10}))?\})\??")
        if not found:
            return item
        self.translation.append(found[0])
        if found[1]:
            return Repeat(item, int(found[1] == "+"), 1 if found[1] == "?" else None)
        least = int(found[2])
        return Repeat(item, least, int(found[4]) if found[4] else None if found[3] else least)

    def _atom(self) -> Node:
        if found := self._take(r"[$^]|\\[AZzbB]"):
            kind = _ASSERTIONS[found[0]]
            self.saw_anchor |= kind in "^$"
            self.translation.append(_TRANSLATED[kind])
            return Assertion(kind)
        if found := self._take(r"\\(?:([1-9]\d*)|k<(\w+)>)"):
            self.translation.append(rf"\g<{found[1] or found[2]}>")
            return Sequence((Assertion("backreference"), ANYTHING))
        if found := self._take(r"\((?:\?(?:(<?[=!])|:|P?<\w+>))?"):
            self.translation.append(found[0])
            item = self._choice()
            if not self._take(r"\)"):
                self.fail("a ( is not closed")
            self.translation.append(")")
            return Assertion(f"(?{found[1]}", item) if found[1] else item
        if found := self._take(r"[*+?]|\{\d+,?\d*\}"):
            self.fail(f"{found[0]} at position {found.start()} repeats nothing")
        if self._take(r"\."):
            ranges = characters.ALL if "s" in self._flags else complement(_LINE_ENDS)
        elif found := self._take(r"\[(\^?)"):
            ranges = self._in_any_case(self._class())
            ranges = complement(ranges) if found[1] else ranges
        else:
            ranges = self._in_any_case(self._member())
        self.translation.append(characters.as_regex(ranges))
        return Character(ranges)

    def _class(self) -> Ranges:
        members: list[tuple[int, int]] = []
        while not self._take(r"\]"):
            check_budget()
            first = self._member()
            if not self._take(r"-(?!\])"):
                members += first
            elif characters.size(last := self._member()) == characters.size(first) == 1:
                if last < first:
                    self.fail("a range runs backwards")
                members.append((first[0][0], last[0][0]))
            else:  # as in [\w-.]
                members += (*first, *characters.of("-"), *last)
        return joined(members)

    def _member(self) -> Ranges:
        if found := self._take(r"\\([dwsDWS])"):
            ranges = _CLASSES[found[1].lower()]
            return ranges if found[1].islower() else complement(ranges)
        if found := self._take(r"\\[pP](?:\{[\w= -]+\}|[A-Z])"):
            try:
                return characters.matching(found[0])
            except regex.error:
                self.fail(f"{found[0]} is no Unicode property")
        code = self._code_point()
        if code > LAST_CHARACTER:
            self.fail(f"{code:#x} is no character")
        return ((code, code),)

    def _code_point(self) -> int:
        if found := self._take(r"\\u(?i:(d[89ab][\da-f]{2}))\\u(?i:(d[c-f][\da-f]{2}))"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self._take(r"\\(?:xH{2}|uH{4}|UH{8}|[ux]\{H+\})".replace("H", "[0-9a-fA-F]")):
            return int(found[0][2:].strip("{}"), 16)
        if found := self._take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        if found := self._take(r"\\([A-Za-z0-9])"):
            if found[1] not in _CONTROLS:
                self.fail(f"{found[0]} is no known escape")
            return _CONTROLS[found[1]]
        if not (found := self._take(r"\\.|[^\\]")):
            self.fail("it ends inside a class or an escape")
        return ord(found[0][-1])

    def _in_any_case(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags or not ranges:
            return ranges
        return characters.matching(f"(?i){characters.as_regex(ranges)}")
