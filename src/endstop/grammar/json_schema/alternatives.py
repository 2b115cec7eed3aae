"""Multiplies out `$ref`, `allOf`, `anyOf` and their kin into a list of plain cases."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from itertools import combinations
from typing import Any

from endstop.grammar.json_schema.cpu_budget import check_budget
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import TYPES, Schema, target_of
from endstop.grammar.json_schema.patterns import parse_pattern
from endstop.grammar.json_schema.validation import UnjudgedError, Validator, identity

# Keywords of our own, which the validator skips
UNENFORCED = "unenforced"  # keywords that were not multiplied out
NARROWED = "narrowed"  # keywords that this case reads too strictly
ABSENT = "absent"  # properties that must not come
MENTIONED = "mentioned"  # properties that may come, though `properties` does not list them

_MAX_MULTIPLIED_CASES = 256
_MAX_CASES = 20_000
_MAX_COMPARED_CASES = 300  # of a `oneOf`, pair by pair
_MULTIPLIED_OUT = ("$ref", "allOf", "anyOf", "unevaluatedProperties", "unevaluatedItems")

Part = dict[str, Any]


class Case:
    """Parts of a schema that all apply to one value. No part has a choice left in it."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        distinct = {id(part): part for part in parts if part}
        self.parts, self.key = list(distinct.values()), tuple(distinct)

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def listed(self, keyword: str) -> list[Any]:
        """The members of all the keyword's lists, or the keys of its objects, in order."""
        return list(dict.fromkeys(each for value in self.values(keyword) for each in value))

    def count_bounds(self, noun: str) -> tuple[int, int | None]:
        return max(self.values(f"min{noun}"), default=0), min(
            self.values(f"max{noun}"), default=None
        )

    def property_schemas(self, name: str) -> Iterator[Schema]:
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            found = [
                each for source, each in patterns.items() if parse_pattern(source).search(name)
            ]
            if name in part.get("properties", ()):
                found.append(part["properties"][name])
            yield from found or [part.get("additionalProperties", True)]
            yield name not in part.get(ABSENT, ())

    @functools.cached_property
    def types(self) -> set[str]:
        types = set(TYPES)
        for names in self.values("type"):
            types &= {*names, "integer"} if "number" in names else set(names)
        return types

    @functools.cached_property
    def constants(self) -> dict[Hashable, Any] | None:
        """What `const` and `enum` leave, by identity. None if there is neither."""
        lists = [*([each] for each in self.values("const")), *self.values("enum")]
        maps = [{identity(each): each for each in listed} for listed in lists]
        if not maps:
            return None
        return {key: each for key, each in maps[0].items() if all(key in m for m in maps)}


class Alternatives:
    """Each valid value fits some case. What a case lets in beyond that, its parts still name."""

    def __init__(self, root: dict[str, Any], validator: Validator) -> None:
        self._root, self._validator = root, validator
        self._cases: dict[int, list[Case] | None] = {}
        self._exclusive: dict[int, bool] = {}

    def of(self, schemas: Iterable[Schema]) -> list[Case]:
        """The cases of a value to which all these schemas apply."""
        cases = [Case()]
        for schema in schemas:
            cases = _multiply(cases, self._of_one(schema), {"allOf": [schema]})
        return cases

    def declare(self, case: Case, departures: Departures) -> None:
        """Note the keywords that combine schemas, and that a value of this case may still break."""
        departures.unenforced.update(case.listed(UNENFORCED))
        for part in case.parts:
            if part.get("not", False) is not False:
                departures.unenforced.add("not")
            if "if" in part and part.keys() & {"then", "else"}:
                departures.unenforced.add("if")
            if "oneOf" in part and not self._is_exclusive(part):
                departures.unenforced.add("oneOf")

    def valid_constants(self, case: Case) -> list[Any]:
        """The validator picks them, so every keyword is enforced on them."""
        parts = []
        for part in case.parts:
            settled = "oneOf" in part and not case.values(UNENFORCED) and self._is_exclusive(part)
            skipped = ("const", "enum", "oneOf") if settled else ("const", "enum")
            parts.append({key: value for key, value in part.items() if key not in skipped})
        return [each for each in (case.constants or {}).values() if self.may_fit(each, parts)]

    def may_fit(self, value: Any, schemas: Iterable[Schema]) -> bool:
        try:
            return all(self._validator.is_valid(value, each) for each in schemas if each != {})
        except UnjudgedError:
            return True

    def _of_one(self, schema: Schema) -> list[Case]:
        if isinstance(schema, bool):
            return [Case()] * schema
        if id(schema) not in self._cases:
            self._cases[id(schema)] = None
            self._cases[id(schema)] = self._multiply_out(schema)
        cases = self._cases[id(schema)]
        if cases is None:
            raise ValueError("a $ref leads back to itself before any property or item.")
        return cases

    def _multiply_out(self, schema: Part) -> list[Case]:
        if schema.get("not") in (True, {}):
            return []
        own = Case([{key: each for key, each in schema.items() if key not in _MULTIPLIED_OUT}])
        cases = [Case()]
        for keyword, value in schema.items():  # in order, since properties come in that order
            if keyword == "properties":
                cases = _multiply(cases, [own], {})
            for options, fallback in self._factors(keyword, value):
                cases = _multiply(cases, options, fallback)
        cases = _multiply(cases, [own], {})
        if "properties" in schema:  # leave room for what a condition may ask for
            branches = [schema.get("then", True), schema.get("else", True)]
            for case in (case for each in branches for case in self._of_one(each)):
                if names := case.listed("properties"):
                    cases = _multiply(cases, [Case([{MENTIONED: names}])], {})
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if keyword in schema:
                cases = [_closed(case, keyword, schema[keyword], len(cases)) for case in cases]
        return cases

    def _factors(self, keyword: str, value: Any) -> Iterator[tuple[list[Case], Part]]:
        """Each list of options, with the schema that stands for it if there are too many."""
        if keyword == "$ref":
            yield self._of_one(target_of(self._root, value)), {keyword: value}
        elif keyword == "allOf":
            yield from ((self._of_one(each), {keyword: [each]}) for each in value)
        elif keyword in ("anyOf", "oneOf"):
            options = {case.key: case for each in value for case in self._of_one(each)}
            yield list(options.values()), {keyword: value}
        elif keyword in ("dependentRequired", "dependentSchemas"):
            for name, needs in value.items():
                listed = isinstance(needs, list)
                present = {"type": ["object"], "required": [name, *(needs if listed else ())]}
                options_if_present = [Case()] if listed else self._of_one(needs)
                with_name = _multiply([Case([present])], options_if_present, {keyword: value})
                yield [Case([{ABSENT: [name]}]), *with_name], {keyword: {name: needs}}

    def _is_exclusive(self, part: Part) -> bool:
        """Whether no value fits two branches of the part's `oneOf`, so that it is an `anyOf`."""
        if id(part) not in self._exclusive:
            beside = {key: value for key, value in part.items() if key != "oneOf"}
            branches = [
                [Case([beside, *case.parts]) for case in self._of_one(each)]
                for each in part["oneOf"]
            ]
            cases = [case for branch in branches for case in branch]
            constants = [key for case in cases for key in case.constants or ()]
            self._exclusive[id(part)] = (
                all(case.constants is not None for case in cases)
                and len(constants) == len(set(constants))
            ) or (
                len(cases) <= _MAX_COMPARED_CASES
                and all(self._are_apart(*pair, depth=2) for pair in combinations(branches, 2))
            )
        return self._exclusive[id(part)]

    def _are_apart(self, some: list[Case], others: list[Case], depth: int) -> bool:
        return all(self._is_apart(first, second, depth) for first in some for second in others)

    def _is_apart(self, first: Case, second: Case, depth: int) -> bool:
        """By their types, their constants, or a property that one of them requires."""
        check_budget()
        if first.constants is not None and second.constants is not None:
            return first.constants.keys().isdisjoint(second.constants)
        for listing, other in ((first, second), (second, first)):
            if listing.constants is not None:
                return not any(self.may_fit(c, other.parts) for c in listing.constants.values())
        shared = first.types & second.types
        if shared != {"object"} or not depth:
            return not shared
        return any(
            self._are_apart(
                self.of(first.property_schemas(name)),
                self.of(second.property_schemas(name)),
                depth - 1,
            )
            for name in first.listed("required") + second.listed("required")
        )


def _multiply(cases: list[Case], options: list[Case], fallback: Part) -> list[Case]:
    count = len(cases) * len(options)
    if len(options) > 1 and count > (_MAX_MULTIPLIED_CASES if len(cases) > 1 else _MAX_CASES):
        options = [Case([fallback | {UNENFORCED: list(fallback)}])]
    products = {}
    for case in cases:
        for option in options:
            check_budget()
            product = Case([*case.parts, *option.parts]) if case.parts else option
            if product.types:
                products[product.key] = product
    return list(products.values())


def _closed(case: Case, keyword: str, rest: Schema, case_count: int) -> Case:
    """Within one case it is known what is evaluated, so `rest` is for what the case leaves over."""
    part: Part
    if keyword == "unevaluatedProperties":
        if case.values("additionalProperties"):
            return case
        named = ("properties", "patternProperties")
        part = {each: dict.fromkeys(case.listed(each), True) for each in named}
        part["additionalProperties"] = rest
    else:
        if case.values("items"):
            return case
        part = {"prefixItems": [True] * max(map(len, case.values("prefixItems")), default=0)}
        part["items"] = rest
    # A value that fits several cases has the properties of them all evaluated.
    uncertain = case_count > 1 or any(map(case.values, ("if", "contains", UNENFORCED)))
    return Case(
        [*case.parts, part | ({NARROWED: [keyword]} if uncertain and rest is not True else {})]
    )
