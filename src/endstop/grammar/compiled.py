"""Compiling a constraint, and what a compiled one can say about an output."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

from endstop.contract.errors import SamplingError, SettingError
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar import rules as r
from endstop.grammar.automaton import Automaton
from endstop.grammar.budget import CompileBudget
from endstop.grammar.cursor import GrammarCursor, Turns
from endstop.grammar.ebnf import portable_ebnf
from endstop.grammar.json_schema import JsonSchema
from endstop.grammar.macros import MacroMatcher, compile_macros
from endstop.grammar.matcher import AutomatonMatcher, Matcher
from endstop.grammar.network import Network
from endstop.grammar.reader import read_ebnf, read_regex
from endstop.grammar.strain import strains_engines
from endstop.grammar.token_trie import TokenTrie
from endstop.off_loop import LARGE, off_loop

_LOG_PREFIX = re.compile(r"^\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Compiler:
    """Compiles constraints for one vocabulary. It may be called from several threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._trie = TokenTrie(vocabulary)

    def compile(self, setting: str, source: str) -> "Grammar":
        """`source` is the regex or the EBNF, or the JSON of a schema or of the choices."""
        try:
            schema = JsonSchema(source) if setting == "json_schema" else None
            return Grammar(setting, source, schema, self._vocabulary, self._trie)
        except (RuntimeError, ValueError, TypeError) as error:
            reason = _LOG_PREFIX.sub("", str(error)).strip()[:500]
            raise SettingError(f"{setting} cannot be compiled: {reason}") from None


def _read(setting: str, source: str, budget: CompileBudget) -> r.Rules:
    if setting == "regex":
        return {"root": read_regex(source, budget)}
    if setting == "choice":
        return {"root": r.Choice([r.Text(option) for option in json.loads(source)])}
    return read_ebnf(source, budget, by_hand=setting == "grammar")


class Grammar:
    """A compiled constraint, shared by every request that has it."""

    def __init__(
        self,
        setting: str,
        source: str,
        schema: JsonSchema | None,
        vocabulary: Vocabulary,
        trie: TokenTrie,
    ) -> None:
        source, budget = schema.ebnf if schema else source, CompileBudget()
        rules = _read(setting, source, budget)
        has_macros = False
        for each in (each for body in rules.values() for each in r.walk(body)):
            budget.pause()
            has_macros |= isinstance(each, r.Macro)
            if isinstance(each, r.Tokens) and max(each.ids) >= vocabulary.vocab_size:
                raise ValueError(f"token id {max(each.ids)} is not in the vocabulary.")
        is_a_strain = strains_engines(rules, budget)

        self.ebnf = portable_ebnf(rules, budget)  # for engines that compile grammars themselves
        # One that does not travel is upheld by the client's check of each token.
        self.travels = not (has_macros or is_a_strain)
        self.verdicts = schema.verdicts if schema else []  # whatever the backend
        self.unenforced_keywords = schema.unenforced_keywords if schema else []
        self._schema, self._vocabulary = schema, vocabulary
        self._judging: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
        self._judging = WeakValueDictionary()
        self.matcher: Callable[[], Matcher]
        self._size: Callable[[], int]
        self.item_count: Callable[[], int] = lambda: 0  # of the parser's states so far
        if not has_macros:
            automaton = Automaton(Network(rules, budget), trie)
            self.matcher = lambda: AutomatonMatcher(automaton)
            self._size = lambda: automaton.size_bytes
            self.item_count = lambda: automaton.item_count
        elif is_a_strain:
            raise ValueError(
                "it is too large or too ambiguous for XGrammar, which alone runs its macros. "
                "Write them as plain rules."
            )
        else:
            compiled = compile_macros(source, trie)
            size: int = compiled.memory_size_bytes
            self.matcher = lambda: MacroMatcher(compiled, vocabulary.vocab_size)
            self._size = lambda: size

    @property
    def size_bytes(self) -> int:
        """It grows as sequences reach new states."""
        return self._size() + len(self.ebnf)

    async def catch_up(self, token_ids: Sequence[int]) -> None:
        """Go through an earlier output in turns, so that `cursor` then takes no time."""
        matcher, turns = self.matcher(), Turns()
        for token in token_ids[matcher.skip_known(token_ids) :]:
            await turns.prepare(matcher, token)
            if not matcher.accept_token(token):
                return

    def cursor(self, sample: Sample) -> GrammarCursor:
        """A cursor positioned after the sample's output so far."""
        cursor = GrammarCursor(self.matcher(), self._vocabulary, sample)
        for token in sample.output_token_ids[cursor.matcher.skip_known(sample.output_token_ids) :]:
            cursor.consume(token)
        return cursor

    async def judge(self, token_ids: Sequence[int], cut_bytes: int) -> bool:
        """`is_satisfied_by`, off the event loop if it may be slow, as any validation may be."""
        size = LARGE if self._schema else len(token_ids)
        # One output at a time, so that a slow schema takes one thread and leaves the others.
        async with self._judging.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            return await off_loop(partial(self.is_satisfied_by, token_ids, cut_bytes), size)

    def is_satisfied_by(self, token_ids: Sequence[int], cut_bytes: int) -> bool:
        """Whether the tokens, less their last `cut_bytes` bytes, satisfy the grammar."""
        whole, rest = list(token_ids), b""
        while cut_bytes > 0:
            data = self._vocabulary.token_bytes[whole.pop()]
            rest, cut_bytes = data[: max(0, len(data) - cut_bytes)], cut_bytes - len(data)
        matcher = self.matcher()
        try:
            unread = whole[matcher.skip_known(whole) :]
            if not (all(map(matcher.accept_token, unread)) and matcher.is_completed(rest)):
                return False
        except SamplingError:  # past the budget: the output is kept, and not called complete
            return False
        text = b"".join(self._vocabulary.token_bytes[token] for token in whole) + rest
        return self._schema is None or self._schema.validates(text)
