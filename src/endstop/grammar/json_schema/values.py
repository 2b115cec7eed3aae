"""Rules for any JSON value under a linked schema."""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from endstop.grammar.json_schema.alternatives import NARROWED, Alternatives, Case
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import TYPES, Schema
from endstop.grammar.json_schema.numbers import Numbers
from endstop.grammar.json_schema.objects import Objects, Punctuation
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, text
from endstop.grammar.json_schema.strings import Strings
from endstop.grammar.json_schema.validation import Validator

# Schemas often leave `type` out, and whoever lists properties wants an object.
_IMPLIED_BY = {"object": ("properties", "additionalProperties"), "array": ("items", "prefixItems")}


class Values:
    def __init__(
        self, root: dict[str, Any], validator: Validator, departures: Departures, rules: RuleWriter
    ) -> None:
        self._root, self._departures, self._rules = root, departures, rules
        self._alternatives = Alternatives(root, validator)
        self._strings, self._numbers = Strings(rules, departures), Numbers(rules, departures)

        def in_braces(content: str, or_empty: bool) -> list[Symbols]:
            return rules.bracketed("{", content, "}", or_empty)

        self._punctuation = Punctuation(self._strings, (), rules.colon, rules.comma, in_braces)
        self._objects = Objects(
            rules, self._punctuation, self._alternatives, departures, self._rule
        )
        self._names: dict[tuple[int, ...], tuple[str, Case]] = {}  # the case keeps its key in use
        self._unfilled: list[tuple[str, str, Case]] = []

    def write(self) -> str:
        """Write the schema's rules, and return the name of its own."""
        root = self._root_rule()
        while self._unfilled:
            name, kind, case = self._unfilled.pop()
            self._rules.fill(name, (self._objects.body if kind == "object" else self._array)(case))
        return root

    def _root_rule(self) -> str:
        return self._rule([self._root])

    def _rule(self, schemas: Iterable[Schema]) -> str:
        cases = self._alternatives.of(schemas)
        for case in cases:
            if case.key not in self._names:
                self._names[case.key] = (self._of_case(case), case)
        return self._rules.either(self._names[case.key][0] for case in cases)

    def _of_case(self, case: Case) -> str:
        self._departures.narrowed.update(case.listed(NARROWED))
        if case.constants is not None:
            constants = self._alternatives.valid_constants(case)
            whole = "number" not in case.types
            return self._rules.define(s for each in constants for s in self._constant(each, whole))
        self._alternatives.declare(case, self._departures)
        return self._rules.either(self._of_type(kind, case) for kind in self._kinds(case))

    def _kinds(self, case: Case) -> list[str]:
        types = case.types - {"integer"} if "number" in case.types else case.types
        if not case.values("type"):
            types = {kind for kind, by in _IMPLIED_BY.items() if any(map(case.values, by))} or types
        return [kind for kind in TYPES if kind in types]

    def _of_type(self, kind: str, case: Case) -> str:
        if kind in ("object", "array"):  # filled later, since they may hold themselves
            self._unfilled.append((name := self._rules.reserve(), kind, case))
            return name
        if kind == "string":
            return self._strings.rule(case)
        if kind in ("number", "integer"):
            return self._numbers.rule(case, whole=kind == "integer")
        words = ("true", "false") if kind == "boolean" else ("null",)
        return self._rules.define(each for word in words for each in self._word(word))

    def _word(self, word: str) -> list[Symbols]:
        return [(text(word),)]

    def _array(self, case: Case) -> list[Symbols]:
        rules, (least, most) = self._rules, case.count_bounds("Items")
        listed = max(map(len, case.values("prefixItems")), default=0)
        if case.values("prefixItems") and not case.values("items") and least <= listed:
            most = listed if most is None else min(most, listed)
        if any(case.values("uniqueItems")) and (most is None or most > 1):
            self._departures.unenforced.add("uniqueItems")
        for part in case.parts:
            if "contains" in part and (part.get("minContains", 1) or "maxContains" in part):
                self._departures.unenforced.add("contains")
        if case.values("contains") and not case.values("items"):  # it may need an unlisted item
            most = case.count_bounds("Items")[1]

        def item(position: int) -> str:
            return self._rule(
                prefix[position] if position < len(prefix) else part.get("items", True)
                for part in case.parts
                for prefix in [part.get("prefixItems", ())]
            )

        spelled_out = max(listed, 1) if most is None else min(max(listed, 1), most)
        more = None if most is None else most - spelled_out
        rest = rules.repeat((*rules.comma, item(listed)), max(0, least - spelled_out), more)
        for position in reversed(range(1, spelled_out)):
            ending: list[Symbols] = [()] if position >= least else []
            rest = rules.define([*ending, (*rules.comma, item(position), rest)])
        content = rules.define([(item(0), rest)] if spelled_out else [])
        return rules.bracketed("[", content, "]", or_empty=not least)

    def _constant(self, value: Any, whole: bool = False) -> Iterator[Symbols]:
        rules = self._rules
        if isinstance(value, dict | list):
            is_object, symbols = isinstance(value, dict), list[str]()
            for name, each in value.items() if isinstance(value, dict) else enumerate(value):
                symbols += rules.comma if symbols else ()
                names = self._punctuation.names
                symbols += (*names.constant(str(name)), *rules.colon) if is_object else ()
                symbols.append(rules.define(self._constant(each)))
            opening, closing = "{}" if is_object else "[]"
            content = rules.define([tuple(symbols)] if symbols else [])
            yield from rules.bracketed(opening, content, closing, or_empty=not symbols)
        elif isinstance(value, str):
            yield self._strings.constant(value)
        elif isinstance(value, Decimal):
            if is_short_integer := value.adjusted() < 400 and value == value.to_integral_value():
                yield (text(str(int(value))),)
            if not (whole and is_short_integer):
                as_float = repr(float(value))
                yield (text(as_float if Decimal(as_float) == value else str(value)),)
        else:
            yield from self._word(json.dumps(value))
