"""Rules for JSON objects: the named properties in order, and then any others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from endstop.grammar.json_schema import anchors
from endstop.grammar.json_schema.alternatives import ABSENT, MENTIONED, Alternatives, Case
from endstop.grammar.json_schema.anchors import Condition
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import Schema
from endstop.grammar.json_schema.patterns import Choice, literal, parse_pattern
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols
from endstop.grammar.json_schema.strings import Strings

_MAX_NAME_CLASSES = 64


@dataclass(frozen=True)
class Punctuation:
    """How an object's members are written."""

    names: Strings
    before_name: Symbols
    colon: Symbols
    comma: Symbols
    enclosed: Callable[[str, bool], list[Symbols]]  # from the members' rule, and if none may come
    sorts_names: bool = False


class Objects:
    def __init__(
        self,
        rules: RuleWriter,
        punctuation: Punctuation,
        alternatives: Alternatives,
        departures: Departures,
        value_rule: Callable[[Iterable[Schema]], str],
    ) -> None:
        self._rules, self._marks, self._alternatives = rules, punctuation, alternatives
        self._strings, self._departures = punctuation.names, departures
        self._value_rule = value_rule

    def body(self, case: Case) -> list[Symbols]:
        rules, required = self._rules, set(case.listed("required"))
        keywords = ("properties", MENTIONED, "required", ABSENT)
        names = list(dict.fromkeys(name for each in keywords for name in case.listed(each)))
        members = []
        for name in sorted(names, key=str.lower) if self._marks.sorts_names else names:
            fits = self._alternatives.may_fit(name, case.values("propertyNames"))
            value = self._value_rule([*case.property_schemas(name), fits])
            if value != rules.nothing or name in required:
                members.append(
                    (self._member(self._strings.constant(name), value), name in required)
                )
        least, most = case.count_bounds("Properties")
        is_closed = (
            any(map(case.values, ("properties", "patternProperties")))
            and not case.values("additionalProperties")
            and (least <= len(members) or bool(case.listed("patternProperties")))
        )
        other = rules.define(self._other_members(case, names, is_closed))
        has_others = other != rules.nothing
        if has_others and least > len(required) + 1:  # a name that comes twice counts once
            self._departures.unenforced.add("minProperties")
        if most is not None and not has_others and most >= len(members):
            most = None
        content = self._members(members, other, least if least > len(required) else 0, most)
        return self._marks.enclosed(content, not required and not least)

    def _member(self, name: Symbols, value: str) -> Symbols:
        return (*self._marks.before_name, *name, *self._marks.colon, value)

    def _members(
        self, members: list[tuple[Symbols, bool]], other: str, least: int, most: int | None
    ) -> str:
        """One member or more. Built from the back, with a rule for each count of those before."""
        rules = self._rules
        top = min(len(members), max(least, 1) if most is None else most)  # larger counts are alike

        def others_after(count: int) -> str:
            fewest, room = max(0, least - count), None if most is None else most - count
            if count:
                return rules.repeat((*self._marks.comma, other), fewest, room)
            more = rules.repeat((*self._marks.comma, other), max(0, fewest - 1), room and room - 1)
            return rules.nothing if room == 0 else rules.define([(other, more)])

        rest = [others_after(count) for count in range(top + 1)]
        for position, (member, is_required) in reversed(list(enumerate(members))):
            following, rest = rest, []
            for count in range(min(position, top) + 1):
                alternatives: list[Symbols] = [] if is_required else [(following[count],)]
                if count != most:
                    comma = self._marks.comma if count else ()
                    alternatives.append((*comma, *member, following[min(count + 1, top)]))
                rest.append(rules.define(alternatives))
        return rest[0]

    def _other_members(self, case: Case, names: list[str], is_closed: bool) -> Iterator[Symbols]:
        unnamed = Condition("properties", Choice(tuple(map(literal, names))), negated=True)
        for matched, conditions in self._name_classes(case.listed("patternProperties")):
            if is_closed and not matched:
                continue
            schemas: list[Schema] = []
            for part in case.parts:
                found = [s for p, s in part.get("patternProperties", {}).items() if p in matched]
                schemas += found or [part.get("additionalProperties", True)]
            if (value := self._value_rule(schemas)) != self._rules.nothing:
                name = self._name(case, [*conditions, unnamed] if names else conditions)
                yield self._member((name,), value)

    def _name_classes(self, sources: list[str]) -> list[tuple[list[str], list[Condition]]]:
        """The names, split by which of the patterns they match."""
        keyword = "patternProperties"
        classes: list[tuple[list[str], list[Condition]]] = [([], [])]
        for source in sources:
            pattern = parse_pattern(source)
            if source and not pattern.is_anchored:
                self._departures.unanchored.add(source)
            misses = [Condition(keyword, anchors.searched(pattern.tree), negated=True)]
            hits = list(anchors.conditions(pattern, keyword)) if source else []
            split = [([*matched, source], conditions + hits) for matched, conditions in classes]
            split += [(matched, conditions + misses) for matched, conditions in classes]
            classes = [each for each in split if self._strings.may_hold(each[1])]
            if len(classes) > _MAX_NAME_CLASSES:
                self._departures.unenforced.add(keyword)
                return [([each], []) for each in sources] + [([], [])]
        return classes

    def _name(self, case: Case, conditions: list[Condition]) -> str:
        names = []
        for option in self._alternatives.of(case.values("propertyNames")):
            if option.constants is not None:
                valid = self._alternatives.valid_constants(option)
                tree = Choice(tuple(literal(each) for each in valid if isinstance(each, str)))
                listed = Condition("propertyNames", tree)
                names.append(self._strings.rule(Case(), [listed, *conditions]))
            elif "string" in option.types:
                self._alternatives.declare(option, self._departures)
                names.append(self._strings.rule(option, conditions))
        return self._rules.either(names)
