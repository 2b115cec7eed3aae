import json

import jsonschema
import pytest

from endstop.grammar.compiled import Compiler

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
WITH_A = {"type": "object", "properties": {"a": {}}}


@pytest.fixture(scope="module")
def judge(byte_checkpoint):
    compiler = Compiler(byte_checkpoint)

    def lets_through(schema, invalid):
        assert not jsonschema.Draft202012Validator(schema).is_valid(invalid)
        grammar = compiler.compile("json_schema", json.dumps(schema))
        return grammar.is_satisfied_by(json.dumps(invalid).encode(), 0), grammar.unenforced_keywords

    return lets_through


@pytest.mark.parametrize(
    ("schema", "invalid", "keyword"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], "uniqueItems"),
        ({"type": "array", "items": {}, "contains": INTEGER}, ["a"], "contains"),
        ({"not": INTEGER}, 1, "not"),
        ({"allOf": [INTEGER, INTEGER | {"minimum": 5}]}, 1, "allOf"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1, "oneOf"),
        ({"type": "number", "multipleOf": 0.5}, 0.3, "multipleOf"),
        (INTEGER | {"multipleOf": 3, "minimum": 2}, 4, "multipleOf"),
        (STRING | {"pattern": "^a+$", "maxLength": 2}, "aaa", "maxLength"),
        ({"minimum": 3}, 1, "minimum"),
        (STRING | {"enum": [1, "a"]}, 1, "type"),
        ({"$defs": {"a": INTEGER}, "$ref": "#/$defs/a", "minimum": 4}, 1, "minimum"),
        ({"type": "object", "required": ["a"]}, {}, "required"),
        (WITH_A | {"dependentRequired": {"a": ["b"]}}, {"a": 1}, "dependentRequired"),
        (WITH_A | {"patternProperties": {"^a": INTEGER}}, {"a": "x"}, "patternProperties"),
        ({"type": "object", "properties": {"a": {"not": INTEGER}}}, {"a": 1}, "not"),
    ],
)
def test_what_xgrammar_lets_through_is_reported(judge, schema, invalid, keyword):
    assert judge(schema, invalid) == (True, [keyword])


@pytest.mark.parametrize(
    ("schema", "invalid"),
    [
        ({"allOf": [INTEGER]}, "a"),
        ({"oneOf": [INTEGER, STRING]}, None),
        ({"anyOf": [INTEGER, {"type": "null"}], "default": None, "title": "A"}, "a"),
        (STRING | {"enum": ["a"]}, "b"),
        (INTEGER | {"multipleOf": 3}, 4),
        (INTEGER | {"minimum": 3}, 1),
        ({"properties": {"not": INTEGER}, "required": ["not"]}, {}),
        ({"const": {"not": 1}}, 1),
    ],
)
def test_what_it_enforces_is_not(judge, schema, invalid):
    assert judge(schema, invalid) == (False, [])
