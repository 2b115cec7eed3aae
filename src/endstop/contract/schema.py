"""The shape of a JSON schema: its subschemas, and the limits on its size."""

from collections.abc import Iterator
from typing import Any

from endstop.contract import limits

_HOLDS_SCHEMAS = {
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"),
    *("items", "not", "oneOf", "prefixItems", "propertyNames", "then"),
    *("unevaluatedItems", "unevaluatedProperties"),
}
_NAMES_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and every schema inside it. Property names and constants are not schemas."""
    if isinstance(schema, dict):
        yield schema
        for child in _children(schema):
            yield from subschemas(child)


def check_size(schema: Any) -> None:
    """Raise `ValueError` past the limits, in bounded time even for a cyclic value."""
    too_deep = ValueError(f"nests deeper than the limit of {limits.MAX_SCHEMA_DEPTH}")
    level, values = [schema], 0
    # A level of schemas takes up to two levels of JSON, as in {"properties": {"a": ...}}.
    for _ in range(2 * limits.MAX_SCHEMA_DEPTH + 2):
        containers = [each for each in level if isinstance(each, dict | list | tuple)]
        values += sum(map(len, containers))
        if values > limits.MAX_GRAMMAR_BYTES:
            raise ValueError("is over the limit of 1 MiB")
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    if level or _depth(schema) > limits.MAX_SCHEMA_DEPTH:
        raise too_deep


def _depth(schema: Any) -> int:
    if not isinstance(schema, dict):
        return 0
    return 1 + max(map(_depth, _children(schema)), default=0)


def _children(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _NAMES_SCHEMAS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _HOLDS_SCHEMAS:
            yield from value if isinstance(value, list) else [value]
