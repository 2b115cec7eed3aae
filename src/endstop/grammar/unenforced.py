"""The parts of a JSON schema that XGrammar accepts but does not enforce."""

from collections.abc import Iterator
from typing import Any

from endstop.contract.schema import subschemas

_NEVER_ENFORCED = {
    *("$dynamicRef", "$recursiveRef", "contains", "dependencies", "dependentRequired"),
    *("dependentSchemas", "else", "if", "maxContains", "minContains", "not", "then"),
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LENGTHS = {"minLength", "maxLength"}
# XGrammar infers an object from `properties` and an array from `items`, but nothing else.
_OBJECT_HINTS = {"properties", "additionalProperties", "unevaluatedProperties"}
_ARRAY_HINTS = {"items", "prefixItems", "unevaluatedItems"}
_FOR_OBJECTS = {"required", "minProperties", "maxProperties", "patternProperties", "propertyNames"}
_FOR_ARRAYS = {"minItems", "maxItems"}
_FOR_SCALARS = {*_BOUNDS, *_LENGTHS, "multipleOf", "pattern"}
# The first of these that is present is compiled, and the keywords beside it are dropped.
_EXCLUSIVE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
_ASSERTIONS = {
    *(*_OBJECT_HINTS, *_ARRAY_HINTS, *_FOR_OBJECTS, *_FOR_ARRAYS, *_FOR_SCALARS, *_EXCLUSIVE),
    "type",
}
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def unenforced_keywords(schema: dict[str, Any]) -> list[str]:
    """The keywords that the output may break, sorted."""
    return sorted({keyword for each in subschemas(schema) for keyword in _unenforced(each)})


def _unenforced(schema: dict[str, Any]) -> Iterator[str]:
    keys = schema.keys()
    yield from keys & _NEVER_ENFORCED
    if schema.get("uniqueItems"):
        yield "uniqueItems"
    if exclusive := next((keyword for keyword in _EXCLUSIVE if keyword in schema), None):
        yield from _beside(exclusive, schema)
        return

    types = _types(schema)
    if not types:
        yield from keys & _FOR_SCALARS
        yield from () if keys & _OBJECT_HINTS else keys & _FOR_OBJECTS
        yield from () if keys & _ARRAY_HINTS else keys & _FOR_ARRAYS
    if "multipleOf" in schema and ("number" in types or keys & _BOUNDS):
        yield "multipleOf"
    if keys & {"pattern", "format"}:
        yield from keys & _LENGTHS
    properties = schema.get("properties") or {}
    if properties:
        yield from keys & {"patternProperties", "propertyNames"}
    if any(name not in properties for name in schema.get("required") or ()):
        yield "required"


def _beside(exclusive: str, schema: dict[str, Any]) -> Iterator[str]:
    value = schema[exclusive]
    dropped = schema.keys() & _ASSERTIONS - {exclusive}
    if exclusive in ("const", "enum"):
        constants = [value] if exclusive == "const" else value
        if all(_TYPE_NAMES[type(constant)] & _types(schema) for constant in constants):
            dropped.discard("type")
    yield from dropped
    if (
        (exclusive == "$ref" and not str(value).startswith("#"))
        or (exclusive == "allOf" and len(value) > 1)
        or (exclusive == "oneOf" and not _have_distinct_types(value))
    ):
        yield exclusive


def _have_distinct_types(branches: list[Any]) -> bool:
    """Whether no value can satisfy two branches, judging by their types alone."""
    typed = [_types(branch) if isinstance(branch, dict) else set() for branch in branches]
    names = ["number" if name == "integer" else name for types in typed for name in types]
    return len(branches) == 1 or (all(typed) and len(names) == len(set(names)))


def _types(schema: dict[str, Any]) -> set[str]:
    declared = schema.get("type") or []
    return set(map(str, declared if isinstance(declared, list) else [declared]))
