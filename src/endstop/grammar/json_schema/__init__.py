"""A JSON schema as a grammar, with what that grammar leaves out, and a judge of finished text.

linking.py flattens references and drafts. alternatives.py turns `allOf`, `anyOf` and their kin into
a list of plain cases. values.py writes each case as EBNF rules, through objects.py, strings.py and
numbers.py. XGrammar's own converter is not used: it drops keywords without saying which, and what
it drops differs by version.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from endstop.contract.schema import subschemas
from endstop.contract.support import Support, Verdict
from endstop.grammar.json_schema.cpu_budget import OverBudgetError, cpu_budget
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import OUTSIDE_REF, link
from endstop.grammar.json_schema.rule_writer import RuleWriter
from endstop.grammar.json_schema.validation import UnjudgedError, Validator, read_json
from endstop.grammar.json_schema.values import Values

MAX_CONVERSION_SECONDS = 10.0
MAX_VALIDATION_SECONDS = 5.0

Notation = Callable[[dict[str, Any], Validator, Departures, RuleWriter], Values]


@contextmanager
def converting() -> Iterator[RuleWriter]:
    """The rules of one grammar, and the budget for writing them."""
    try:
        with cpu_budget(MAX_CONVERSION_SECONDS):
            yield RuleWriter()
    except OverBudgetError:
        raise ValueError(
            f"it takes over {MAX_CONVERSION_SECONDS:g} s to convert. Simplify it."
        ) from None
    except RecursionError:
        raise ValueError("its references or patterns nest too deeply. Simplify it.") from None


class SchemaRules:
    """One schema among a grammar's rules. Its references stay its own, beside any other's."""

    def __init__(self, source: str, rules: RuleWriter, notation: Notation = Values) -> None:
        schema, departures = link(read_json(source)), Departures()
        departures.outside = {n[OUTSIDE_REF] for n in subschemas(schema) if OUTSIDE_REF in n}
        self._departures, self._validator = departures, Validator(schema)
        self.rule = notation(schema, self._validator, departures, rules).write()
        self.unenforced_keywords = sorted(
            departures.unenforced | {"$ref" for _ in departures.outside}
        )

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """One on each way in which the rules depart from the standard."""
        explained = self._departures.explained()
        return [Verdict("json_schema", Support.APPROXIMATE, *each) for each in explained]

    def unsatisfiable(self) -> ValueError:
        reasons = "".join(f", given that {each.reason}" for each in self.verdicts)
        return ValueError(f"no value satisfies it{reasons}. Loosen it.")

    def validates(self, text: bytes) -> bool:
        """Whether the text is valid under the schema. It is not, if that can't be found out."""
        try:
            with cpu_budget(MAX_VALIDATION_SECONDS):
                return self._validator.is_valid(read_json(text.decode(errors="replace")))
        except (OverBudgetError, UnjudgedError, RecursionError, ValueError, ArithmeticError):
            return False


class JsonSchema(SchemaRules):
    """One schema as a grammar of its own."""

    def __init__(self, source: str) -> None:
        with converting() as rules:
            super().__init__(source, rules)
            if (ebnf := rules.ebnf(self.rule)) is None:
                raise self.unsatisfiable()
        self.ebnf = ebnf
