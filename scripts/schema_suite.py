"""Runs JSON-Schema-Test-Suite through Endstop's grammars, and counts what goes wrong.

    python -m scripts.schema_suite JSON-Schema-Test-Suite/tests/draft2020-12

It exits with 1 if an invalid instance gets through, or a valid one is shut out in silence.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice, permutations, product
from pathlib import Path
from typing import Any

import xgrammar

from endstop.grammar.json_schema import JsonSchema
from endstop.grammar.json_schema.formats import FORMATS

FAULTS = (
    "invalid instances called complete",
    "invalid instances that an exact grammar admits",
    "valid instances that the validator rejects",
    "valid instances shut out in silence",
)
_MAX_SPELLINGS = 200


def spellings(value: Any) -> Iterator[str]:
    """The value with its properties in each order, and with 1.0 also as 1."""
    if isinstance(value, dict):
        for names in permutations(value):
            for texts in product(*(spellings(value[name]) for name in names)):
                keys = (json.dumps(name, ensure_ascii=False) for name in names)
                yield "{" + ", ".join(map("{}: {}".format, keys, texts)) + "}"
    elif isinstance(value, list):
        yield from (f"[{', '.join(texts)}]" for texts in product(*map(spellings, value)))
    else:
        yield json.dumps(value, ensure_ascii=False)
        if type(value) in (int, float) and value == int(value):
            yield from (str(int(value)), f"{int(value)}.0")


def widened(schema: Any, narrowing: str) -> Any:
    """The same schema by the standard, but spelled so as to lift one documented narrowing."""
    if isinstance(schema, list):
        return [widened(each, narrowing) for each in schema]
    if not isinstance(schema, dict):
        return schema
    wider = {k: v if k in ("const", "enum") else widened(v, narrowing) for k, v in schema.items()}
    if narrowing == "a known format" and str(wider.get("format")) in FORMATS:
        del wider["format"]
    if narrowing == "an implied type" and wider.keys() & _CONTAINER_KEYWORDS:
        wider.setdefault("type", ["object", "array", "string", "number", "boolean", "null"])
    if narrowing == "unlisted properties or items":
        if wider.keys() & {"properties", "patternProperties"}:
            wider.setdefault("unevaluatedProperties", True)
        if "prefixItems" in wider:
            wider.setdefault("unevaluatedItems", True)
    return wider


_CONTAINER_KEYWORDS = {
    *("properties", "additionalProperties", "unevaluatedProperties"),
    *("items", "prefixItems", "unevaluatedItems"),
}
_NARROWINGS = ("a known format", "an implied type", "unlisted properties or items")
_COMPILER = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([b"a"], stop_token_ids=[]))


def admits(schema: JsonSchema, value: Any) -> bool:
    compiled = _COMPILER.compile_grammar(schema.ebnf)
    for text in islice(spellings(value), _MAX_SPELLINGS):
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        if matcher.accept_string(text) and matcher.is_terminated():
            return True
    return False


def outcomes(source: Any, schema: JsonSchema | None, test: dict[str, Any]) -> Iterator[str]:
    value = test["data"]
    yield "valid instances" if test["valid"] else "invalid instances"
    if schema is None:
        yield from ["valid instances under a refused schema"] * test["valid"]
        return
    admitted, judged_valid = admits(schema, value), schema.validates(json.dumps(value).encode())
    if not test["valid"]:
        yield from [FAULTS[0]] * judged_valid + [FAULTS[1]] * (admitted and not schema.verdicts)
        return
    if not judged_valid and "$ref" not in schema.unenforced_keywords:
        yield FAULTS[2]
    if not admitted and not schema.verdicts:
        for narrowing in _NARROWINGS:
            source = widened(source, narrowing)
            if admits(JsonSchema(json.dumps(source)), value):
                yield f"valid instances shut out as documented, by {narrowing}"
                return
        yield FAULTS[3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--list", action="store_true", help="name each schema that is not exact")
    arguments = parser.parse_args()
    counts = Counter(dict.fromkeys(("exact schemas", "declared schemas", "refused schemas"), 0))
    counts.update(dict.fromkeys(FAULTS, 0))
    for path in sorted(arguments.folder.glob("*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            place = f"{path.name}: {group['description']}"
            try:
                schema = JsonSchema(json.dumps(group["schema"]))
                why = "; ".join(verdict.reason for verdict in schema.verdicts)
                kind = "declared" if why else "exact"
            except ValueError as error:
                schema, kind, why = None, "refused", str(error)
            counts[f"{kind} schemas"] += 1
            if why and arguments.list:
                print(f"{kind}: {place}: {why}")
            for test in group["tests"]:
                for outcome in outcomes(group["schema"], schema, test):
                    counts[outcome] += 1
                    if outcome in FAULTS:
                        print(f"{outcome}: {place}: {test['description']}")
    for name, count in counts.items():
        print(f"{count:5} {name}")
    sys.exit(any(counts[fault] for fault in FAULTS) or not counts["valid instances"])


if __name__ == "__main__":
    main()
