"""Seeded random schemas and patterns, against a validator that shares no code with Endstop's."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from itertools import product
from random import Random

import jsonschema_rs
import pytest

from endstop.grammar.json_schema.formats import FORMATS
from scripts.schema_suite import spellings
from tests.grammar.schema_walks import Walker

NAMES = ["a", "b", "ab", 'q"', "é"]
SCALARS = [None, True, False, 0, 1, -3, 6, 12, 0.5, -1.25, "", "\n", "aab", "b\\a", *NAMES]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_value(random, depth=2):
    kind = random.randrange(4 if depth else 2)
    if kind < 2:
        return random.choice(SCALARS)
    values = [random_value(random, depth - 1) for _ in range(random.randrange(4))]
    return values if kind == 2 else dict(zip(random.sample(NAMES, 3), values, strict=False))


def random_body(random, depth):
    atoms = ["a", "b", "é", '"', r"\\", r"\n", ".", "[^a]", "[a-z]", "[^0-9]", r'[a"\\]', "😀"]
    pieces = []
    for _ in range(random.randint(1, 3)):
        atom = random.choice(atoms)
        if depth and random.random() < 0.3:
            atom = f"({random_body(random, depth - 1)}|{random_body(random, depth - 1)})"
        pieces.append(atom + random.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}", "{1,}?"]))
    return "".join(pieces)


def random_pattern(random):
    shapes = ["^X$", "^X", "X$", "^X|X$", "^X$|^X", "(^|b)X($|a)", "^(?!X)X$", "^(?=X$)X", "(^X)?X"]
    first, *rest = random.choice(shapes).split("X")
    return first + "".join(random_body(random, 1) + each for each in rest)


def random_schema(random, depth=2, inside=False):
    """It lifts the narrowing that the contract documents, so an exact grammar takes all values."""
    if random.random() < 0.1:
        return random.choice([True, True, False, *[{"$ref": "#"}] * inside])

    def below():
        return random_schema(random, depth - 1, inside=True)

    def beside():
        return random_schema(random, depth - 1, inside)

    def some(make):
        return [make() for _ in range(random.randint(1, 3))]

    counts = [side + noun for side in ("min", "max") for noun in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = {
        **dict.fromkeys(counts, lambda: random.randrange(4)),
        **dict.fromkeys(bounds, lambda: random.choice([0, 1, -3, 0.5, -1.25, 12, 100.125])),
        "multipleOf": lambda: random.choice([2, 3, 0.5, 0.25, 1.5]),
        "pattern": lambda: random_pattern(random),
        "enum": lambda: some(lambda: random_value(random)),
        "required": lambda: random.sample(NAMES, random.randint(1, 2)),
        "dependentRequired": lambda: {random.choice(NAMES): random.sample(NAMES, 1)},
    }
    applicators = {
        **dict.fromkeys(("items", "additionalProperties", "propertyNames", "contains"), below),
        **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), below),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: some(beside)),
        "not": beside,
        "prefixItems": lambda: some(below),
        "properties": lambda: {name: below() for name in random.sample(NAMES, 2)},
        "patternProperties": lambda: {p: below() for p in random.sample(["^a", "b$", "^.$"], 2)},
        "dependentSchemas": lambda: {random.choice(NAMES): beside()},
    }
    keywords = random.sample(list(makers), random.randrange(3))
    keywords += random.sample(list(applicators), random.randint(1, 3) if depth else 0)
    schema = {keyword: (makers | applicators)[keyword]() for keyword in keywords}
    schema["type"] = random.sample(TYPES, random.choice([1, 2, 5, 7, 7]))
    if schema.keys() & {"properties", "patternProperties"}:
        schema.setdefault("unevaluatedProperties", True)
    if "prefixItems" in schema:
        schema.setdefault("unevaluatedItems", True)
    return schema


def compare(schema, random, values):
    """Returns how many values were compared with an exact grammar."""
    reference = jsonschema_rs.Draft202012Validator(schema, offline=True)
    try:
        walker = Walker(schema)
    except ValueError as error:
        if "no value satisfies it" not in str(error):
            raise
        walker, has_verdicts = None, "given that" in str(error)
    if walker is None:
        assert has_verdicts or not any(map(reference.is_valid, values)), schema
        return 0
    for value in values:
        valid = reference.is_valid(value)
        assert walker.schema.validates(json.dumps(value).encode()) == valid, (schema, value)
        if walker.is_exact:
            assert any(map(walker.admits_text, spellings(value))) == valid, (schema, value)
    for text in filter(None, (walker.walk(random) for _ in range(6))):
        json.loads(text.decode(errors="replace"))
        if walker.is_exact:
            assert walker.schema.validates(text), (schema, text)
            # The reference can't hold a lone surrogate, or a huge exponent.
            if not re.search(rb"\\ud|\de[+-]?\d{3}", text.lower()):
                value = json.loads(text.decode(errors="replace"), parse_float=Decimal)
                assert reference.is_valid(value), (schema, text)
    return len(values) * walker.is_exact


def test_an_exact_grammar_takes_the_valid_values_and_no_others():
    seeds = range(100)
    compared = 0
    for random in map(Random, seeds):
        values = [random_value(random) for _ in range(20)]
        compared += compare(random_schema(random), random, values)
    assert compared > 5 * len(seeds)


def test_patterns_mean_what_the_standard_says():
    seeds = range(53)
    texts = ["".join(each) for n in range(4) for each in product('ab"\\\né😀', repeat=n)]
    compared = 0
    for random in map(Random, seeds):
        schema = {"type": "string", "pattern": random_pattern(random)}
        schema |= random.choice([{}, {"maxLength": 2}, {"minLength": 2}])
        compared += compare(schema, random, random.sample(texts, 40))
    assert compared > 15 * len(seeds)


def test_numbers_are_followed_exactly():
    seeds = range(40)

    def number(random):
        return Decimal(random.randint(-1200, 1200)).scaleb(random.randint(-3, 1))

    for random in map(Random, seeds):
        low, high = sorted([number(random), number(random)])
        step = Decimal(random.choice(["0.001", "0.01", "0.25", "1", "3"]))
        walker = Walker(
            f'{{"type": ["number", "null"], "minimum": {low}, "exclusiveMaximum": {high}, '
            f'"multipleOf": {step}}}'
        )
        assert walker.is_exact
        near = [bound + n * step for bound in (low, high, 0) for n in (-1, 0, 1)]
        for value in filter(None, [*near, *(number(random) for _ in range(30))]):
            valid = low <= value < high and not Fraction(value) % Fraction(step)
            assert walker.admits_text(f"{value:f}") == valid, (low, high, step, value)
            assert walker.schema.validates(str(value).encode()) == valid


@pytest.mark.parametrize(("least", "most"), [(0, 1), (2, None), (17, 17), (3, 100), (40, 2500)])
def test_an_escape_counts_as_one_character(least, most):
    random = Random(least)
    walker = Walker({"type": "string", "minLength": least} | ({"maxLength": most} if most else {}))
    edges = [bound + step for bound in (least, most or 70) for step in (-1, 0, 1)]
    for length, alphabet in product(edges, ["a", 'aaaaaaaaaé"\n\x01😀', "a" * 99 + "\\"]):
        value = "".join(random.choices(alphabet, k=length))
        valid = least <= len(value) <= (most or len(value))
        assert walker.admits(value) == walker.admits_text(json.dumps(value)) == valid, value


# The others have rules that no pattern holds, such as the days of leap seconds.
@pytest.mark.parametrize(
    "name", sorted(FORMATS.keys() - {"email", "hostname", "time", "date-time"})
)
def test_a_format_gives_values_of_that_format(name):
    schema, random = {"type": "string", "format": name}, Random(0)
    reference = jsonschema_rs.Draft202012Validator(schema, validate_formats=True)
    walker = Walker(schema)
    texts = [text.decode(errors="replace") for _ in range(20) if (text := walker.walk(random))]
    assert len(texts) > 5
    assert [text for text in texts if not reference.is_valid(json.loads(text))] == []
