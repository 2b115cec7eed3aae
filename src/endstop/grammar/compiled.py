"""Compiling a constraint."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from endstop.contract.errors import RefusedError, SettingError
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar import rules as r
from endstop.grammar.automaton import Automaton
from endstop.grammar.budget import CompileBudget
from endstop.grammar.ebnf import portable_ebnf
from endstop.grammar.grammar import Grammar
from endstop.grammar.json_schema import JsonSchema
from endstop.grammar.leads import Lead
from endstop.grammar.matcher import AutomatonMatcher, Matcher
from endstop.grammar.network import Network
from endstop.grammar.reader import read_ebnf, read_regex
from endstop.grammar.strain import strains_engines
from endstop.grammar.token_trie import TokenTrie

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Compiler:
    """Compiles constraints for one vocabulary. It may be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._trie = TokenTrie(vocabulary)

    def compile(self, setting: str, source: str, lead: Lead | None = None) -> "CompiledGrammar":
        """`source` is the regex or the EBNF, or the JSON of a schema or of the choices."""
        try:
            schema = JsonSchema(source) if setting == "json_schema" else None
            return CompiledGrammar(setting, source, schema, lead, self._vocabulary, self._trie)
        except ImportError as error:
            raise RefusedError(
                f"This {setting} needs XGrammar ({error}). Install Endstop's 'grammar' extra."
            ) from None
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:500]
            raise SettingError(f"{setting} cannot be compiled: {reason}") from None


def _read(setting: str, source: str, budget: CompileBudget) -> r.Rules:
    if setting == "regex":
        return {"root": read_regex(source, budget)}
    if setting == "choice":
        return {"root": r.Choice([r.Text(option) for option in json.loads(source)])}
    return read_ebnf(source, budget, by_hand=setting == "grammar")


class CompiledGrammar(Grammar):
    """A compiled constraint, shared by every request that has it."""

    def __init__(
        self,
        setting: str,
        source: str,
        schema: JsonSchema | None,
        lead: Lead | None,
        vocabulary: Vocabulary,
        trie: TokenTrie,
    ) -> None:
        super().__init__(vocabulary)
        source, budget = schema.ebnf if schema else source, CompileBudget()
        rules = _read(setting, source, budget)
        rules = lead.before(rules) if lead else rules
        has_macros = False
        for each in (each for body in rules.values() for each in r.walk(body)):
            budget.pause()
            has_macros |= isinstance(each, r.Macro)
            if isinstance(each, r.Tokens) and max(each.ids) >= vocabulary.vocab_size:
                raise ValueError(f"token id {max(each.ids)} is not in the vocabulary.")
        is_a_strain = strains_engines(rules, budget)

        self.ebnf = portable_ebnf(rules, budget)
        self.travels = not (has_macros or is_a_strain)
        self.verdicts = schema.verdicts if schema else []
        self.unenforced_keywords = schema.unenforced_keywords if schema else []
        self.lead, self.has_schema, self._schema, self._trie = lead, bool(schema), schema, trie
        self._matcher: Callable[[], Matcher]
        self._size: Callable[[], int]
        self.item_count: Callable[[], int] = lambda: 0  # of the parser's states so far
        if not has_macros:
            automaton = Automaton(Network(rules, budget), trie)
            self._matcher = lambda: AutomatonMatcher(automaton)
            self._size = lambda: automaton.size_bytes
            self.item_count = lambda: automaton.item_count
        elif is_a_strain:
            raise ValueError(
                "it is too large or too ambiguous for XGrammar, which alone runs its macros. "
                "Write them as plain rules."
            )
        else:
            from endstop.grammar.macros import MacroMatcher, compile_macros

            compiled = compile_macros(self.ebnf if lead else source, trie)
            size: int = compiled.memory_size_bytes
            self._matcher = lambda: MacroMatcher(compiled, vocabulary.vocab_size)
            self._size = lambda: size

    @property
    def size_bytes(self) -> int:
        """It grows as sequences reach new states."""
        return self._size() + len(self.ebnf)

    @cached_property
    def every_token(self) -> NDArray[np.uint8]:
        """The mask that bans nothing."""
        return np.packbits(self._trie.is_spelled, None, "little")

    def matcher(self) -> Matcher:
        return self._matcher()

    def is_valid(self, token_ids: Sequence[int], rest: bytes) -> bool:
        if self._schema is None:
            return True
        text = self.vocabulary.bytes_of(token_ids) + rest
        for piece in self.lead.header if self.lead else ():
            spelled = self.vocabulary.text_of([piece]) if isinstance(piece, int) else piece
            text = text.removeprefix(spelled.encode())
        return self._schema.validates(text)
