"""Follows a schema's grammar byte by byte, with XGrammar alone."""

import json

import numpy as np
import xgrammar

from endstop.grammar.json_schema import JsonSchema

_END = 256
_TOKENS = [bytes([byte]) for byte in range(256)] + [b"<end>"]
_COMPILER = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo(_TOKENS, stop_token_ids=[_END]), max_threads=1, cache_enabled=False
)
_WEIGHTS = np.ones(257)
_WEIGHTS[128:256], _WEIGHTS[list(b" \t\r\n")] = 0.1, 0.05
_WEIGHTS[list(b'"]}')], _WEIGHTS[list(b"\\,ab0")], _WEIGHTS[_END] = 20, 8, 5


class Walker:
    def __init__(self, schema):
        self.schema = JsonSchema(schema if isinstance(schema, str) else json.dumps(schema))
        self.is_exact = not self.schema.verdicts
        self._compiled = _COMPILER.compile_grammar(self.schema.ebnf)

    def admits_text(self, text):
        matcher = xgrammar.GrammarMatcher(self._compiled)
        return all(map(matcher.accept_token, [*text.encode(), _END]))

    def admits(self, value):
        return self.admits_text(json.dumps(value, ensure_ascii=False))

    def walk(self, random, most=150):
        """A random text of the grammar, or None if it gets too long."""
        matcher, text = xgrammar.GrammarMatcher(self._compiled), bytearray()
        mask = np.empty((1, 9), dtype=np.int32)
        for _ in range(most):
            matcher.fill_next_token_bitmask(mask)
            allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:257])
            assert len(allowed), f"a dead end after {text}"
            [token] = random.choices(allowed.tolist(), _WEIGHTS[allowed].tolist())
            if token == _END:
                return bytes(text)
            assert matcher.accept_token(token)
            text.append(token)
        return None
