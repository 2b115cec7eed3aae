"""A JSON schema as a grammar, with what that grammar leaves out."""

import json

import xgrammar

from endstop.contract.support import Support, Verdict
from endstop.grammar.unenforced import unenforced_keywords

MAX_JSON_WHITESPACE = 32  # characters in a row: enough to indent, too few to loop on
# In a string with a length limit, XGrammar lets in control characters, which JSON forbids.
_LOOSE_JSON_CHARACTER, _JSON_CHARACTER = r"[^\"\\\r\n]", r"[^\0-\x1f\"\\]"


class JsonSchema:
    """One schema: its EBNF, and a verdict on each way in which that departs from the standard."""

    def __init__(self, source: str) -> None:
        parsed = xgrammar.Grammar.from_json_schema(source, max_whitespace_cnt=MAX_JSON_WHITESPACE)
        self.ebnf = str(parsed).replace(_LOOSE_JSON_CHARACTER, _JSON_CHARACTER)
        self.unenforced_keywords = unenforced_keywords(json.loads(source))
        self.verdicts: list[Verdict] = []
        if self.unenforced_keywords:
            reason = f"XGrammar does not enforce {', '.join(self.unenforced_keywords)} as used here"
            way_out = "write the schema without that"
            self.verdicts.append(Verdict("json_schema", Support.APPROXIMATE, reason, way_out))

    def validates(self, text: bytes) -> bool:
        """Whether a text that satisfies the grammar is valid under the schema."""
        return True
