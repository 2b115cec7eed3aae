import json
import re
import threading
from typing import Annotated, Literal

import pydantic
import pytest

from endstop import LLM, ApproximateWarning
from endstop.backends import driver
from endstop.grammar import json_schema
from endstop.grammar.json_schema import JsonSchema
from tests.grammar.schema_walks import Walker

INTEGER, NUMBER, STRING = {"type": "integer"}, {"type": "number"}, {"type": "string"}
WITH_A = {"type": "object", "properties": {"a": {}}}
DRAFT = "http://json-schema.org/draft-0{}/schema#".format
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)
LIST_OF = {
    "$id": "list",
    "items": {"$dynamicRef": "#item"},
    "$defs": {"any": {"$dynamicAnchor": "item"}},
}


def pattern(source, **beside):
    return STRING | {"pattern": source} | beside


def validates(schema, text):
    return JsonSchema(json.dumps(schema)).validates(text.encode())


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$ref": "#n", "$defs": {"n": INTEGER | {"$anchor": "n"}}}, [1], ["a"]),
        (
            {"$ref": "list", "$defs": {"l": LIST_OF, "s": STRING | {"$dynamicAnchor": "item"}}},
            [["a"]],
            [[1]],
        ),
        ({"$defs": {"a": INTEGER}, "$ref": "#/$defs/a", "minimum": 4}, [4], [1]),
        ({"$ref": "#/parts/a~1b", "parts": {"a/b": INTEGER}}, [4], ["a"]),
        ({"allOf": [INTEGER, {"minimum": 5}, {"multipleOf": 2}]}, [6], [4, 7]),
        ({"oneOf": [INTEGER, STRING]}, [1, "a"], [None]),
        (STRING | {"enum": [1, "a", "b"], "not": {"const": "b"}}, ["a"], [1, "b"]),
        ({"const": {"not": [1, "\n"]}}, [{"not": [1, "\n"]}], [1, {"not": [True, "\n"]}]),
        ({"minimum": 3}, [3, "a"], [1]),
        (NUMBER | {"multipleOf": 0.01}, [0.07, -3, 19.99], [0.075]),
        (INTEGER | {"multipleOf": 1025}, [0, -2050], [1026]),
        (INTEGER | {"minimum": 2**64}, [2**64], [2**64 - 1]),
        (NUMBER | {"minimum": 0, "maximum": 1}, [0, 0.12345678, 1.0], [1.0000001]),
        (pattern("^https://"), ["https://a.test"], [" https://"]),
        (pattern("^a|b$"), ["ax", "x\nb"], ["xa", "b\n"]),
        (pattern(r"^C:\\[^/]+$"), ['C:\\"\t'], ["C:a", "C:\\/"]),
        (pattern(r"^.\d\s$"), ["\x001\ufeff"], ["\r1 ", "a٣ ", "a1\x1f"]),
        (pattern(r"^\p{Lu}\u{1F600}$"), ["É😀"], ["é😀"]),
        (pattern("(?i)^ab$"), ["aB"], ["ac"]),
        (pattern("^a+$", maxLength=2), ["aa"], ["aaa"]),
        (pattern("^[a-z]{1,9000}$"), ["a" * 40], ["", "A"]),
        (pattern(ZOD_EMAIL, format="email"), ["a.b@c.de"], ["a}!@b", "a..b@c.de"]),
        (STRING | {"minLength": 1}, ['a\n"b"'], [""]),
        ({"type": "object", "required": ["a"]}, [{"a": 1, "b": 2}], [{}]),
        (WITH_A | {"dependentRequired": {"a": ["b"]}}, [{}, {"a": 1, "b": 1}], [{"a": 1}]),
        (WITH_A | {"patternProperties": {"^a": INTEGER}}, [{"a": 1, "ab": 2}], [{"a": "x"}]),
        ({"type": "object", "propertyNames": {"enum": ["x", "y"]}}, [{"y": 1, "x": 1}], [{"z": 1}]),
        ({"properties": {"a": STRING | {"required": True}, "b": False}}, [{"a": ""}], [{"b": 1}]),
        ({"items": [INTEGER], "additionalItems": STRING}, [[1, "a"]], [[1, 1]]),
        (NUMBER | {"$schema": DRAFT(4), "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        (
            {
                "$schema": DRAFT(7),
                "items": {"$ref": "#n", "minimum": 4},
                "definitions": {"n": INTEGER | {"$id": "#n"}},
            },
            [[1]],
            [["a"]],
        ),
    ],
)
def test_what_is_enforced(schema, valid, invalid):
    walker = Walker(schema)
    assert walker.schema.verdicts == []
    for value in (*valid, *invalid):
        judged = walker.schema.validates(json.dumps(value).encode())
        assert walker.admits(value) == judged == any(value is each for each in valid), value


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "keyword"),
    [
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1], "uniqueItems"),
        ({"type": "array", "contains": INTEGER}, ["a", 1], ["a"], "contains"),
        ({"properties": {"a": {"not": INTEGER}}}, {"a": ""}, {"a": 1}, "not"),
        ({"oneOf": [INTEGER, NUMBER]}, 1.5, 1, "oneOf"),
        (
            WITH_A | {"if": {"required": ["a"]}, "then": {"properties": {"b": INTEGER}}},
            {"a": 1, "b": 1},
            {"a": 1, "b": ""},
            "if",
        ),
        (INTEGER | {"multipleOf": 86400}, 172800, 86401, "multipleOf"),
        (pattern(r"^(a|b)\1$"), "aa", "ab", "pattern"),
        (pattern(r"^a\b."), "a-", "ab", "pattern"),
        (pattern("^a+$", maxLength=10_000), "a", "a" * 10_001, "maxLength"),
        (pattern(r"^\d\d:\d\d$", format="time"), "10:30", None, "format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_enforced_is_declared_and_judged(schema, valid, invalid, keyword):
    walker = Walker(schema)
    assert walker.schema.unenforced_keywords == [keyword]
    assert keyword in walker.schema.verdicts[0].reason
    assert walker.admits(valid)
    assert walker.schema.validates(json.dumps(valid).encode())
    assert invalid is None or walker.admits(invalid)
    assert not walker.schema.validates(json.dumps(invalid).encode())


def test_a_pattern_with_no_anchor_is_matched_whole_and_declared():
    walker = Walker(pattern("[a-z]+"))
    assert (walker.admits("ab"), walker.admits("1ab")) == (True, False)
    assert "has no anchor" in walker.schema.verdicts[0].reason


def test_a_listed_property_cannot_come_again_as_another():
    walker = Walker({"properties": {"é": INTEGER}, "additionalProperties": True})
    assert walker.admits_text('{"é": 1, "\\u00e8": ""}')
    assert not walker.admits_text('{"é": 1, "\\u00e9": ""}')


def test_an_exclusive_bound_holds_for_a_reader_with_floats():
    walker = Walker(NUMBER | {"exclusiveMaximum": 1})
    assert walker.admits_text("0.9999999999")
    assert not walker.admits_text("0." + "9" * 20)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friends: list["Pet"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: Annotated[str, pydantic.Field(min_length=1, max_length=40)] | None
    weights: dict[str, pydantic.PositiveFloat]
    place: tuple[int, int]


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_pydantic_model_is_exact():
    walker = Walker(pydantic.TypeAdapter(Pet).json_schema())
    dog = {"kind": "dog", "name": 'R"x', "weights": {"a": 0.5}, "place": [1, 2]}
    assert walker.is_exact
    assert walker.admits_text(json.dumps({"kind": "cat", "friends": [dog]}, indent=2))
    assert not walker.admits(dog | {"kind": "cat"})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strnig"}, "type should be among"),
        (STRING | {"maxLength": "3"}, "maxLength should be a whole number"),
        (NUMBER | {"multipleOf": 0}, "above 0"),
        ({"properties": {"a": "string"}}, "properties should be an object of schemas"),
        ({"$id": 5}, "malformed"),
        ({"$ref": "#/$defs/gone"}, "points to nothing"),
        ({"anyOf": [{"$ref": "#"}]}, "leads back to itself"),
        (WITH_A | {"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no value satisfies"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "no value satisfies"),
        (pattern("(a"), "is not closed"),
        (pattern("[a"), "ends inside a class"),
        (pattern("a{3,1}"), "can't be used"),
        (pattern("^((a{1000}){1000}){1000}$"), "repeats add up"),
        (pattern("(" * 5000), "nest too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_schema_is_refused_with_its_cause(schema, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        JsonSchema(json.dumps(schema))


def test_a_reference_is_never_fetched(tmp_path):
    (path := tmp_path / "any.json").write_text("{}")
    schema = JsonSchema(
        json.dumps({"properties": {"a": {"not": {"not": {"$ref": path.as_uri()}}}}})
    )
    assert "never fetched" in schema.verdicts[-1].reason
    assert (schema.validates(b"{}"), schema.validates(b'{"a": 1}')) == (True, False)


@pytest.mark.parametrize(
    ("schema", "text", "valid"),
    [
        (INTEGER, "1.0", True),
        (INTEGER, "1" * 5000, True),
        (INTEGER, "1e-400", False),
        (NUMBER, "NaN", False),
        ({"maximum": 2**53}, str(2**53 + 1), False),
        ({"multipleOf": 0.5}, "1e999999999", True),
        ({"multipleOf": 3}, "1e999999999", False),
        ({"multipleOf": 3}, "3e-999999999", False),
        ({"uniqueItems": True}, '[{"a": 1}, {"a": 1.0}]', False),
        ({"uniqueItems": True}, "[[1], [true]]", True),
        ({"patternProperties": {r"^\d$": False}}, '{"٣": 1, "1\\n": 1}', True),
        ({"items": {"$ref": "#"}}, "[" * 100 + "]" * 100, True),
        ({"items": {"$ref": "#"}}, "[" * 5000 + "]" * 5000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_validator_is_exact(schema, text, valid):
    assert validates(schema, text) == valid


def doubling(levels):
    """Any value is valid, but the library finds that out 2 ** levels times."""
    refs = [{"$ref": f"#/$defs/{n}"} for n in range(levels + 1)]
    steps = {str(n): {"allOf": [refs[n + 1]] * 2} for n in range(levels)}
    return refs[0] | {"$defs": steps | {str(levels): {}}}


@pytest.mark.parametrize(
    ("schema", "cheap", "costly"),
    [
        ({"items": doubling(60) | {"$id": "x"}}, [], [1]),
        ({"not": pattern("^(a|a|aa)+$")}, "b", "a" * 200 + "b"),
        ({"patternProperties": {"^(a|a|aa)+$": False}}, {"b": 1}, {"a" * 200 + "b": 1}),
    ],
)
def test_what_is_too_costly_to_judge_is_not_complete(monkeypatch, schema, cheap, costly):
    monkeypatch.setattr(json_schema, "MAX_VALIDATION_SECONDS", 0.1)
    assert validates(schema, json.dumps(cheap))
    assert not validates(schema, json.dumps(costly))


def test_a_schema_too_costly_to_convert_is_refused(monkeypatch):
    monkeypatch.setattr(json_schema, "MAX_CONVERSION_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"over 0\.1 s"):
        JsonSchema(json.dumps({"const": 1, "not": doubling(60) | {"$id": "x"}}))


def test_a_completion_that_breaks_an_unenforced_keyword_is_not_complete(byte_checkpoint):
    pair = {"items": {"const": 1}, "minItems": 2, "maxItems": 2}
    with LLM(byte_checkpoint) as llm:
        [allowed] = llm.generate("x", json_schema=pair, logit_bias={ord("]"): 100})
        with pytest.warns(ApproximateWarning, match="uniqueItems"):
            [repeated] = llm.generate("x", json_schema=pair | {"uniqueItems": True})
    assert json.loads(allowed.text) == json.loads(repeated.text) == [1, 1]
    assert (allowed.grammar_complete, repeated.grammar_complete) == (True, False)


def test_slow_judging_holds_up_neither_another_request_nor_an_abort(byte_checkpoint, monkeypatch):
    is_judging, may_end, real = threading.Event(), threading.Event(), JsonSchema.validates

    def slow_for_ones(schema, text):
        if text == b"1":
            is_judging.set()
            assert may_end.wait(60)
        return real(schema, text)

    monkeypatch.setattr(JsonSchema, "validates", slow_for_ones)
    monkeypatch.setattr(driver, "_JUDGING_SECONDS_AFTER_ABORT", 0.1)
    with LLM(byte_checkpoint) as llm:
        slow = llm.submit("x", json_schema={"const": 1}, n=8)  # more than there are threads
        assert is_judging.wait(60)
        assert llm.generate("x", json_schema={"const": 2})[0].grammar_complete
        llm.abort()
        ends = {(each.text, each.finish_reason, each.grammar_complete) for each in slow.result()}
        may_end.set()
    assert ends == {("1", "stop", False)}
