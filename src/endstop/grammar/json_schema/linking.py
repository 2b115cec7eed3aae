"""Rewrites a schema of any draft as one flat schema of draft 2020-12, and checks its keywords.

In the result, each `$ref` is `#/$defs/N`, and only keywords that assert something are left. So
neither the grammar nor the validator ever sees an address that it could fetch.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import referencing.jsonschema as drafts
from jsonschema_specifications import REGISTRY as METASCHEMAS
from referencing.exceptions import NoSuchAnchor, Unresolvable

from endstop.contract import limits
from endstop.contract.schema import subschemas
from endstop.grammar.json_schema.cpu_budget import check_budget
from endstop.grammar.json_schema.patterns import parse_pattern

Schema = dict[str, Any] | bool
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
OUTSIDE_REF = "outsideRef"  # stands for a `$ref` to another document

_BASE_URI = "https://endstop.invalid/schema"
_REF_HIDES_SIBLINGS = (drafts.DRAFT4, drafts.DRAFT6, drafts.DRAFT7)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, Decimal)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


def _map_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(fits, value.values()))


_SCHEMA, _SCHEMAS, _NAMED = "a schema", "a list of schemas", "an object of schemas"
_COUNT, _NUMBER, _POSITIVE = "a whole number of 0 or more", "a number", "a number above 0"
_TEXT, _TEXTS, _NAMED_TEXTS = "a string", "a list of strings", "an object of lists of strings"
_TYPES, _LIST, _SWITCH, _ANY = f"among {', '.join(TYPES)}", "a list", "true or false", "anything"
_FITS: dict[str, Callable[[Any], bool]] = {
    _SCHEMA: _is_schema,
    _SCHEMAS: _list_of(_is_schema),
    _NAMED: _map_of(_is_schema),
    _COUNT: lambda value: _is_number(value) and 0 <= value < 1e309 and value == round(value),
    _NUMBER: lambda value: _is_number(value) and abs(Decimal(value).adjusted()) < 400,
    _POSITIVE: lambda value: _FITS[_NUMBER](value) and value > 0,
    _TEXT: _is_text,
    _TEXTS: _list_of(_is_text),
    _NAMED_TEXTS: _map_of(_list_of(_is_text)),
    _TYPES: _list_of(TYPES.__contains__),
    _LIST: lambda value: isinstance(value, list),
    _SWITCH: lambda value: isinstance(value, bool),
    _ANY: lambda value: True,
}
_SHAPES_BY_TYPE = {
    "": {
        "type": _TYPES,
        "enum": _LIST,
        "const": _ANY,
        **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), _TEXT),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), _SCHEMAS),
        **dict.fromkeys(("not", "if", "then", "else"), _SCHEMA),
    },
    "object": {
        **dict.fromkeys(("properties", "patternProperties", "dependentSchemas"), _NAMED),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), _COUNT),
        "propertyNames": _SCHEMA,
        "required": _TEXTS,
        "dependentRequired": _NAMED_TEXTS,
    },
    "array": {
        **dict.fromkeys(("items", "unevaluatedItems", "contains"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), _COUNT),
        "prefixItems": _SCHEMAS,
        "uniqueItems": _SWITCH,
    },
    "string": {"pattern": _TEXT, "format": _TEXT, "minLength": _COUNT, "maxLength": _COUNT},
    "number": {
        **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
        "multipleOf": _POSITIVE,
    },
}
_KEYWORDS = {
    keyword: (kind, shape)
    for kind, shapes in _SHAPES_BY_TYPE.items()
    for keyword, shape in shapes.items()
}


def link(schema: Any) -> dict[str, Any]:
    """Raises `ValueError` for a keyword of the wrong shape, or a reference to nothing."""
    try:
        return _Linker(schema).linked()
    except (AttributeError, TypeError) as error:  # `referencing` trusts the shapes that it walks
        raise ValueError(f"it has a malformed $id, $defs or subschema ({error}).") from None


def target_of(root: dict[str, Any], ref: str) -> Schema:
    target: Schema = root["$defs"][ref.removeprefix("#/$defs/")]
    return target


class _Linker:
    def __init__(self, schema: Any) -> None:
        dialect = schema.get("$schema") if isinstance(schema, dict) else None
        self._draft = drafts.specification_with(
            str(dialect).replace("https://json-schema.org/draft-", "http://json-schema.org/draft-"),
            default=drafts.DRAFT202012,
        )
        if self._draft is drafts.DRAFT3:
            raise ValueError("draft 3 is not supported. Use draft 4 or a later one.")
        nodes = list(subschemas(schema))
        for node in nodes:
            node.pop("$schema", None)  # tool schemas that were pasted in bring their own
            if self._draft is drafts.DRAFT202012:
                _modernize(node)  # before `referencing` walks it by that draft's shapes
        self._dynamic_names = {n["$dynamicAnchor"] for n in nodes if "$dynamicAnchor" in n}
        self._has_recursive_anchor = any("$recursiveAnchor" in node for node in nodes)
        resource = self._draft.create_resource(schema)
        registry = METASCHEMAS.with_resource(_BASE_URI, resource)
        if any(node.keys() & {"$id", "id", "$anchor", "$dynamicAnchor"} for node in nodes):
            registry = registry.crawl()  # once, and not at each lookup
        self._root = registry.resolver(_BASE_URI).in_subresource(resource)
        self._numbers: dict[Any, int] = {}
        self._targets: list[tuple[Any, Any]] = []
        self._refer_to(schema, self._root)

    def linked(self) -> dict[str, Any]:
        # The list grows as it is read.
        linked = {str(n): self._copy(*target, 0) for n, target in enumerate(self._targets)}
        return {"$ref": "#/$defs/0", "$defs": linked}

    def _copy(self, node: Any, resolver: Any, depth: int) -> Schema:
        check_budget()
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            raise ValueError(f"{repr(node)[:60]} is not a schema. Give an object, true or false.")
        if depth > limits.MAX_SCHEMA_DEPTH:
            raise RecursionError
        if "$ref" in node and self._draft in _REF_HIDES_SIBLINGS:
            node = {"$ref": node["$ref"]}

        def child(each: Schema) -> Schema:
            if isinstance(each, bool):
                return each
            inner = resolver.in_subresource(self._draft.create_resource(each))
            return self._copy(each, inner, depth + 1)

        copy: dict[str, Any] = {}
        references = []
        for keyword, value in _checked(_modernize(dict(node))).items():
            shape = _KEYWORDS[keyword][1]
            if keyword == "$ref":
                copy |= self._follow(keyword, value, resolver)
            elif keyword.startswith("$"):
                references.append(self._follow(keyword, value, resolver))
            elif shape is _SCHEMA:
                copy[keyword] = child(value)
            elif shape is _SCHEMAS:
                copy[keyword] = [child(each) for each in value]
            elif shape is _NAMED:
                copy[keyword] = {name: child(each) for name, each in value.items()}
            else:
                copy[keyword] = int(value) if shape is _COUNT else value
        if references:
            copy["allOf"] = copy.get("allOf", []) + references
        for pattern in (copy.get("pattern", ""), *copy.get("patternProperties", ())):
            parse_pattern(pattern)
        return copy

    def _follow(self, keyword: str, ref: str, resolver: Any) -> dict[str, str]:
        # A schema that was pasted in with its `$id` may still point into the outer one's `$defs`.
        for base in (resolver, self._root):
            try:
                is_recursive = keyword == "$recursiveRef"
                found = drafts.lookup_recursive_ref(base) if is_recursive else base.lookup(ref)
            except (Unresolvable, ValueError):
                continue
            return {"$ref": self._refer_to(found.contents, found.resolver)}
        if ref.startswith("#"):
            raise ValueError(f"{keyword} {ref[:200]!r} points to nothing in the schema.")
        return {OUTSIDE_REF: ref}

    def _refer_to(self, node: Any, resolver: Any) -> str:
        key = (id(node), self._dynamic_bindings(resolver))
        if key not in self._numbers:
            self._numbers[key] = len(self._targets)
            self._targets.append((node, resolver))
        return f"#/$defs/{self._numbers[key]}"

    def _dynamic_bindings(self, resolver: Any) -> frozenset[tuple[str, str]]:
        """Where each dynamic anchor leads from here. A target is copied once for each answer."""
        outermost = {}
        for uri, registry in resolver.dynamic_scope():
            for name in self._dynamic_names:
                check_budget()
                try:
                    if isinstance(registry.anchor(uri, name).value, drafts.DynamicAnchor):
                        outermost[name] = uri
                except NoSuchAnchor:
                    pass
            if self._has_recursive_anchor and "$recursiveAnchor" in registry.contents(uri):
                outermost["#"] = uri
        return frozenset(outermost.items())


def _modernize(node: dict[str, Any]) -> dict[str, Any]:
    """Respell older drafts' keywords in place. They are common under any `$schema`, or none."""
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("dependencies"), dict):
        for name, needs in node["dependencies"].items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            node[keyword] = {name: needs} | node.get(keyword, {})
    return node


def _checked(node: dict[str, Any]) -> dict[str, Any]:
    """The keywords that assert something of the types that the node allows."""
    if isinstance(node.get("type"), str):
        node["type"] = [node["type"]]
    types = node["type"] if _FITS[_TYPES](node.get("type")) else TYPES
    kinds = {"", *("number" if name == "integer" else name for name in types)}
    checked = {}
    for keyword, value in node.items():
        kind, shape = _KEYWORDS.get(keyword, ("unknown", _ANY))
        if kind in kinds and (value is not None or keyword == "const"):
            if not _FITS[shape](value):
                raise ValueError(f"{keyword} should be {shape}, not {str(value)[:60]}.")
            checked[keyword] = value
    return checked
