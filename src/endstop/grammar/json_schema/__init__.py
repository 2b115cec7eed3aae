"""A JSON schema as a grammar, with what that grammar leaves out, and a judge of finished text.

linking.py flattens references and drafts. alternatives.py turns `allOf`, `anyOf` and their kin into
a list of plain cases. values.py writes each case as EBNF rules, through objects.py, strings.py and
numbers.py. XGrammar's own converter is not used: it drops keywords without saying which, and what
it drops differs by version.
"""

from endstop.contract.schema import subschemas
from endstop.contract.support import Support, Verdict
from endstop.grammar.json_schema.cpu_budget import OverBudgetError, cpu_budget
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.linking import OUTSIDE_REF, link
from endstop.grammar.json_schema.validation import UnjudgedError, Validator, read_json
from endstop.grammar.json_schema.values import Values

MAX_CONVERSION_SECONDS = 10.0
MAX_VALIDATION_SECONDS = 5.0


class JsonSchema:
    """One schema: its EBNF, and a verdict on each way in which that departs from the standard."""

    def __init__(self, source: str) -> None:
        departures = Departures()
        try:
            with cpu_budget(MAX_CONVERSION_SECONDS):
                schema = link(read_json(source))
                departures.outside = {
                    n[OUTSIDE_REF] for n in subschemas(schema) if OUTSIDE_REF in n
                }
                self._validator = Validator(schema)
                self.ebnf = Values(schema, self._validator, departures).ebnf()
        except OverBudgetError:
            raise ValueError(
                f"it takes over {MAX_CONVERSION_SECONDS:g} s to convert. Simplify it."
            ) from None
        except RecursionError:
            raise ValueError("its references or patterns nest too deeply. Simplify it.") from None
        self.unenforced_keywords = sorted(
            departures.unenforced | {"$ref" for _ in departures.outside}
        )
        self.verdicts = [
            Verdict("json_schema", Support.APPROXIMATE, reason, way_out)
            for reason, way_out in departures.explained()
        ]

    def validates(self, text: bytes) -> bool:
        """Whether the text is valid under the schema. It is not, if that can't be found out."""
        try:
            with cpu_budget(MAX_VALIDATION_SECONDS):
                return self._validator.is_valid(read_json(text.decode(errors="replace")))
        except (OverBudgetError, UnjudgedError, RecursionError, ValueError, ArithmeticError):
            return False
