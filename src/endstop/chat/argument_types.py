"""The value of an argument that a model writes as bare text, where `7` may be a string."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import unquote

from endstop.chat.nested import nests_too_deeply

# Jinja prints Python's words, so models that were trained through it do too.
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_PYTHON_LITERAL = 1 << 16  # characters; Python's parser keeps the GIL


def read_json(text: str) -> Any:
    """Raises `ValueError` for all that could not be written as JSON again."""
    with suppress(RecursionError):
        value = json.loads(text, parse_constant=_not_json)
        json.dumps(value, allow_nan=False)
        if not nests_too_deeply(value):
            return value
    raise ValueError("It nests too deeply.")


def typed(text: str, name: str, parameters: Any) -> Any:
    """By the tool's schema. Where that is silent, what reads as JSON is JSON."""
    schemas = [each for own in _schemas_of(name, parameters) for each in _branches(own, parameters)]
    types = {kind for schema in schemas for kind in _types_in(schema)}
    if types == {"string"} or any(text in _constants(schema) for schema in schemas):
        return text
    try:
        value = _read(text.strip())
    except ValueError:
        return text
    kind = _TYPES[type(value)]
    fits = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (fits or "string" not in types) else text


def _read(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    with suppress(ValueError):
        return read_json(text)
    if text.startswith(("[", "{")) and len(text) <= _MAX_PYTHON_LITERAL:
        with suppress(SyntaxError, TypeError, RecursionError, MemoryError):
            return read_json(json.dumps(ast.literal_eval(text)))
    raise ValueError(text)


def _schemas_of(name: str, parameters: Any) -> Iterator[Any]:
    for schema in _branches(parameters, parameters):
        properties = schema.get("properties")
        if isinstance(properties, Mapping) and name in properties:
            yield properties[name]
        else:
            yield schema.get("additionalProperties")


def _branches(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """The schema, and all that it combines or refers to."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(each := pending.pop(), Mapping) and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending.append(_target(each.get("$ref"), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += each[keyword] if isinstance(each.get(keyword), list) else ()


def _target(ref: Any, root: Any) -> Any:
    if not (isinstance(ref, str) and ref.startswith("#")):
        return None
    for step in unquote(ref).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _types_in(schema: Mapping[str, Any]) -> Iterator[str]:
    declared = schema.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    yield from (each.lower() for each in listed if isinstance(each, str))
    yield from (_TYPES.get(type(each), "string") for each in _constants(schema))
    if schema.get("nullable"):
        yield "null"


def _constants(schema: Mapping[str, Any]) -> list[Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return [*listed, schema["const"]] if "const" in schema else listed


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON.")
