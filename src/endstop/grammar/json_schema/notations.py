"""The two ways, beside JSON, in which model families write a call's arguments."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from endstop.grammar.json_schema import anchors, characters, dfa
from endstop.grammar.json_schema.alternatives import NARROWED, Case
from endstop.grammar.json_schema.anchors import Condition
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import Schema
from endstop.grammar.json_schema.objects import Objects, Punctuation
from endstop.grammar.json_schema.patterns import Choice, literal, parse_pattern
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, character_class, text
from endstop.grammar.json_schema.strings import Strings
from endstop.grammar.json_schema.validation import Validator
from endstop.grammar.json_schema.values import Values
from endstop.grammar.rules import LAST_CHARACTER, Ranges

_BARE_NAME = r"^[A-Za-z0-9_.$@-]+$"  # of a property that the schema does not list
_NO_SURROGATES: Ranges = ((0, 0xD7FF), (0xE000, LAST_CHARACTER))
_PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}  # as Jinja prints them


def without(texts: Iterable[str]) -> Condition:
    """The strings that hold none of these."""
    tree = anchors.searched(Choice(tuple(map(literal, texts))))
    return Condition("type", tree, negated=True)


def matching(pattern: str, negated: bool = False) -> Condition:
    return Condition("type", anchors.searched(parse_pattern(pattern).tree), negated)


class RawStrings(Strings):
    """Strings with no escapes, between `ends`. They all meet `conditions`."""

    def __init__(
        self,
        rules: RuleWriter,
        departures: Departures,
        conditions: Sequence[Condition],
        ends: Symbols = (),
    ) -> None:
        super().__init__(rules, departures)
        self._conditions, self._ends = tuple(conditions), ends

    def constant(self, string: str) -> Symbols:
        return (*self._ends, text(string), *self._ends)

    def _uncached_string(
        self, conditions: tuple[Condition, ...], least: int, most: int | None
    ) -> str:
        unenforced = self._departures.unenforced
        unenforced.update(c.keyword for c in conditions if anchors.has_assertions(c.tree))
        automaton = self._meeting((*self._conditions, *conditions), unenforced)
        try:
            automaton = (
                dfa.with_length(automaton, least, most) if least or most is not None else automaton
            )
        except dfa.TooLargeError:
            unenforced.update(["minLength"] * bool(least) + ["maxLength"] * (most is not None))
        return self._rules.define(
            [(*self._ends, self._rules.automaton(automaton, _raw, self._ends))]
        )


def _raw(ranges: Ranges, loops: bool) -> list[Symbols]:
    writable = characters.intersection(ranges, _NO_SURROGATES)
    return [(character_class(writable),)] if writable else []


class QuoteMarkerValues(Values):
    """Gemma's: JSON with bare, sorted names, and with strings between two of a marker."""

    def __init__(
        self,
        root: dict[str, Any],
        validator: Validator,
        departures: Departures,
        rules: RuleWriter,
        *,
        marker: str,
        quote: Symbols,
    ) -> None:
        super().__init__(root, validator, departures, rules)
        self._strings = RawStrings(rules, departures, [without([marker])], quote)
        names = RawStrings(rules, departures, [matching(_BARE_NAME)])
        self._punctuation = replace(self._punctuation, names=names, sorts_names=True)
        self._objects = Objects(
            rules, self._punctuation, self._alternatives, departures, self._rule
        )

    def _word(self, word: str) -> list[Symbols]:
        return [(text(word),), *([(text("None"),)] if word == "null" else [])]


class TaggedValues(Values):
    """A pair of tags for each argument. A string stands there as it is, and all else as JSON.

    `tagged(rule, is_string)` gives all of a pair that follows its name.
    """

    def __init__(
        self,
        root: dict[str, Any],
        validator: Validator,
        departures: Departures,
        rules: RuleWriter,
        *,
        before_name: Symbols,
        value_closer: str,
        tagged: Callable[[str, bool], Symbols],
    ) -> None:
        super().__init__(root, validator, departures, rules)
        self._tagged = tagged
        self._raw_strings = RawStrings(rules, departures, [without([value_closer])])
        names = RawStrings(rules, departures, [matching(_BARE_NAME)])
        punctuation = Punctuation(names, before_name, (), (), _unbracketed)
        self._pairs = Objects(rules, punctuation, self._alternatives, departures, self._value)

    def _root_rule(self) -> str:
        bodies: list[Symbols] = []
        for case in self._alternatives.of([self._root]):
            self._departures.narrowed.update(case.listed(NARROWED))
            self._alternatives.declare(case, self._departures)
            if case.constants is not None:
                self._departures.unenforced.add("enum")
            bodies += self._pairs.body(case) if "object" in case.types else ()
        return self._rules.define(bodies)

    def _value(self, schemas: Iterable[Schema]) -> str:
        strings: list[Symbols] = []
        others: list[Symbols] = []
        for case in self._alternatives.of(schemas):
            for is_string, symbols in self._spellings(case):
                (strings if is_string else others).append(symbols)
        kinds = [(strings, True), (others, False)]
        define = self._rules.define
        return define(self._tagged(define(each), is_string) for each, is_string in kinds if each)

    def _spellings(self, case: Case) -> Iterator[tuple[bool, Symbols]]:
        self._departures.narrowed.update(case.listed(NARROWED))
        words: list[str] = []
        if case.constants is not None:
            for each in self._alternatives.valid_constants(case):
                if isinstance(each, str):
                    yield True, self._raw_strings.constant(each)
                else:
                    yield from (
                        (False, s) for s in self._constant(each, "number" not in case.types)
                    )
                    words += [json.dumps(each)] if isinstance(each, bool | None) else []
        else:
            self._alternatives.declare(case, self._departures)
            for kind in self._kinds(case):
                rule = (
                    self._raw_strings.rule(case) if kind == "string" else self._of_type(kind, case)
                )
                yield kind == "string", (rule,)
                words += {"boolean": ["true", "false"], "null": ["null"]}.get(kind, [])
        yield from ((False, (text(_PYTHON_WORDS[word]),)) for word in words)


def _unbracketed(content: str, or_empty: bool) -> list[Symbols]:
    return [(content,), *([()] if or_empty else [])]
