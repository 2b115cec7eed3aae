"""Compiling a constraint, and following one sequence through it. The only user of XGrammar."""

import copy
import json
import re
from collections.abc import Sequence

import numpy as np
import xgrammar
from numpy.typing import NDArray

from endstop.contract.errors import SamplingError, SettingError
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar.json_schema import JsonSchema

# No text has this byte, so a token spelled with it is allowed only where it is named by id.
_NOT_TEXT = b"\xff"
_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Compiler:
    """Compiles constraints for one vocabulary. It may be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        spellings = [
            _NOT_TEXT if token in vocabulary.special_token_ids else data
            for token, data in enumerate(vocabulary.token_bytes)
        ]
        # The stop set differs by request, so cursors apply it and XGrammar knows none.
        tokens = xgrammar.TokenizerInfo(spellings, stop_token_ids=[])
        self._compiler = xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)

    def compile(self, setting: str, source: str) -> "Grammar":
        """`source` is the regex or the EBNF, or the JSON of a schema or of the choices."""
        try:
            schema = JsonSchema(source) if setting == "json_schema" else None
            parsed = _parse(setting, schema.ebnf if schema else source)
            compiled = self._compiler.compile_grammar(parsed)
            return Grammar(compiled, str(parsed), self._vocabulary, schema)
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:500]
            raise SettingError(f"{setting} cannot be compiled: {reason}") from None


def _parse(setting: str, source: str) -> xgrammar.Grammar:
    if setting == "regex":
        return xgrammar.Grammar.from_regex(source)
    if setting == "choice":
        options = [json.dumps(option, ensure_ascii=False) for option in json.loads(source)]
        source = "root ::= " + " | ".join(options)
    return xgrammar.Grammar.from_ebnf(source)


class Grammar:
    """A compiled constraint, shared by every request that has it."""

    def __init__(
        self,
        compiled: xgrammar.CompiledGrammar,
        ebnf: str,
        vocabulary: Vocabulary,
        schema: JsonSchema | None,
    ) -> None:
        self.ebnf = ebnf  # in XGrammar's normal form, for engines that compile it themselves
        self.verdicts = schema.verdicts if schema else []  # whatever the backend
        self.unenforced_keywords = schema.unenforced_keywords if schema else []
        self._schema = schema
        self.size_bytes: int = compiled.memory_size_bytes
        self._compiled = compiled
        self._vocabulary = vocabulary

    def cursor(self, sample: Sample) -> "GrammarCursor":
        """A cursor positioned after the sample's output so far."""
        cursor = GrammarCursor(xgrammar.GrammarMatcher(self._compiled), self._vocabulary, sample)
        for token in sample.output_token_ids:
            cursor.consume(token)
        return cursor

    def is_satisfied_by(self, token_ids: Sequence[int], cut_bytes: int) -> bool:
        """Whether the tokens, less their last `cut_bytes` bytes, satisfy the grammar."""
        whole, rest = list(token_ids), b""
        while cut_bytes > 0:
            data = self._vocabulary.token_bytes[whole.pop()]
            rest, cut_bytes = data[: max(0, len(data) - cut_bytes)], cut_bytes - len(data)
        matcher = xgrammar.GrammarMatcher(self._compiled)
        accepted = all(map(matcher.accept_token, whole)) and matcher.accept_string(rest)
        if not (accepted and matcher.is_completed()):
            return False
        text = b"".join(self._vocabulary.token_bytes[token] for token in whole) + rest
        return self._schema is None or self._schema.validates(text)


class GrammarCursor:
    """One sequence's place in a grammar, under that sequence's own stop set."""

    def __init__(
        self, matcher: xgrammar.GrammarMatcher, vocabulary: Vocabulary, sample: Sample
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._stop_set = sorted(sample.stop_set)
        self._ending_ids = np.array(sorted(sample.ending_ids), dtype=np.int64)
        self._bitmask = np.empty((1, -(-vocabulary.vocab_size // 32)), dtype=np.int32)

    def allowed(self, may_stop: bool) -> NDArray[np.bool_]:
        """The tokens that may come next: [vocabulary]. `may_stop` is false within `min_tokens`."""
        self._matcher.fill_next_token_bitmask(self._bitmask)
        bits = np.unpackbits(self._bitmask.view(np.uint8), bitorder="little")
        allowed = bits[: self._vocabulary.vocab_size].view(np.bool_)
        needed_as_text = self._ending_ids[allowed[self._ending_ids]]
        allowed[self._ending_ids] = False
        satisfied = self._matcher.is_completed()
        if allowed.any():
            allowed[self._stop_set] = satisfied and may_stop
        elif satisfied and len(self._ending_ids):
            allowed[self._ending_ids] = True
        elif len(needed_as_text):
            raise SamplingError(
                f"The grammar can go on only with token id {', '.join(map(str, needed_as_text))}, "
                "which is in the stop set. Change the grammar or stop_token_ids."
            )
        else:
            raise SamplingError("The grammar allows no next token, not even a stop. Change it.")
        return allowed

    def fork(self) -> "GrammarCursor":
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        return twin

    def roll_back(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    def try_consume(self, token: int) -> bool:
        """Move on by a token that is not a stop id, if the grammar allows it."""
        return bool(self._vocabulary.token_bytes[token] and self._matcher.accept_token(token))

    def consume(self, token: int) -> None:
        if not self.try_consume(token):
            raise SamplingError(f"The grammar does not allow token id {token} here.")
