"""Judges a value with the `jsonschema` library: exactly, offline, and within the budget.

That library is used because Python can be stopped between any two keywords. A native validator
could not be, and would hold the GIL through a schema that takes exponential time.
"""

import copy
import json
import re
from collections.abc import Callable, Hashable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from endstop.contract.schema import subschemas
from endstop.grammar.json_schema.cpu_budget import check_budget
from endstop.grammar.json_schema.linking import OUTSIDE_REF, Schema
from endstop.grammar.json_schema.patterns import parse_pattern

_LONG_EXPONENT = re.compile(r"([eE][+-]?0*[1-9]\d{15})\d+")
_Errors = Iterator[ValidationError]


class UnjudgedError(Exception):
    """The answer depends on a document that is never fetched."""


def read_json(text: str) -> Any:
    """Numbers are exact: 0.07 is a multiple of 0.01, and 1e400 is not infinite."""
    return json.loads(text, parse_float=_decimal, parse_int=_integer, parse_constant=_not_json)


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    check_budget()
    if isinstance(value, dict):
        return frozenset((name, identity(each)) for name, each in value.items())
    if isinstance(value, list):
        return ("array", *map(identity, value))
    return ("boolean", value) if isinstance(value, bool) else value


class Validator:
    """For one linked schema. Several threads may use it, each under its own budget."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._validator = _Library(root, registry=Registry())
        self._has_name_patterns = any("patternProperties" in node for node in subschemas(root))

    def is_valid(self, value: Any, part: Schema | None = None) -> bool:
        """Under the whole schema, or under a part that may refer into it."""
        validator, part = self._validator, self._root if part is None else part
        if self._has_name_patterns and (names := set(_property_names(value))):
            root = _with_names_matched({"$defs": self._root["$defs"], "allOf": [part]}, names)
            validator, part = _Library(root, registry=Registry()), root
        return bool(validator.evolve(schema=part).is_valid(value))


def _with_names_matched(root: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """A copy in which each pattern of `patternProperties` is the list of names that it matches.

    Three of the library's keywords give those patterns to `re`, which reads them differently and
    can't be stopped.
    """
    root = copy.deepcopy(root)
    for node in {id(node): node for node in subschemas(root)}.values():
        listed = {}
        for number, (pattern, schema) in enumerate(node.get("patternProperties", {}).items()):
            matched = [re.escape(name) for name in names if parse_pattern(pattern).search(name)]
            listed[rf"(?#{number})\A(?:{'|'.join(matched or ['(?!)'])})\Z"] = schema
        if listed:
            node["patternProperties"] = listed
    return root


def _property_names(value: Any) -> Iterator[str]:
    check_budget()
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _property_names(each)


def _integer(digits: str) -> int | Decimal:
    return int(digits) if len(digits) < 500 else Decimal(digits)  # `int` takes quadratic time


def _decimal(number: str) -> Decimal:
    """JSON has no limit on exponents, but `Decimal` has one, far past any schema's numbers."""
    return Decimal(_LONG_EXPONENT.sub(r"\1", number))


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")


def _is_integer(checker: Any, value: Any) -> bool:
    return type(value) is int or (type(value) is Decimal and value == value.to_integral_value())


def _is_boolean(checker: Any, value: Any) -> bool:
    check_budget()  # the library's search for evaluated properties asks this, and runs no keyword
    return isinstance(value, bool)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not parse_pattern(pattern).search(value):
        yield ValidationError("pattern")


def _multiple_of(validator: Any, step: int | Decimal, value: Any, schema: Any) -> _Errors:
    if validator.is_type(value, "number") and value:
        _, digits, exponent = Decimal(value).as_tuple()
        # A step has under 400 digits on each side, so a larger exponent changes no answer.
        near = max(-len(digits) - 2000, min(int(exponent), 4000))
        if Fraction(Decimal((0, digits, near))) % Fraction(step):
            yield ValidationError("multipleOf")


def _unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> _Errors:
    """The library's own takes quadratic time on objects."""
    if unique and isinstance(value, list) and len(set(map(identity, value))) < len(value):
        yield ValidationError("uniqueItems")


def _outside_ref(*_: Any) -> NoReturn:
    raise UnjudgedError


def _budgeted(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        check_budget()
        return keyword(*arguments)

    return run


_KEYWORDS: dict[str, Callable[..., Any]] = {
    **Draft202012Validator.VALIDATORS,
    "pattern": _pattern,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    OUTSIDE_REF: _outside_ref,
}
_Library: Any = validators.extend(
    Draft202012Validator,
    {name: _budgeted(keyword) for name, keyword in _KEYWORDS.items()},
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine_many(
        {"integer": _is_integer, "boolean": _is_boolean}
    ),
)
