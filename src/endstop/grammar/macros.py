"""Grammars with macros such as `TagDispatch`, which XGrammar's own matcher runs.

Its calls can't be interrupted, so it gets only grammars that are small and unambiguous.
"""

import copy
import time
from collections.abc import Sequence
from typing import Self

import numpy as np
import xgrammar
from numpy.typing import NDArray

from endstop.grammar.budget import MAX_MACRO_MASK_SECONDS, too_costly
from endstop.grammar.token_trie import TokenTrie


def compile_macros(source: str, trie: TokenTrie) -> xgrammar.CompiledGrammar:
    if not hasattr(xgrammar.GrammarMatcher, "fork"):
        raise ValueError("its macros need XGrammar 0.1.33 or later. Upgrade, or write plain rules.")
    # The stop set differs by request, so cursors apply it and XGrammar knows none.
    tokens = xgrammar.TokenizerInfo(trie.spellings, stop_token_ids=[])
    compiler = xgrammar.GrammarCompiler(tokens, max_threads=1, cache_enabled=False)
    return compiler.compile_grammar(xgrammar.Grammar.from_ebnf(source))


class MacroMatcher:
    """XGrammar's matcher as a `Matcher`."""

    work = 0

    def __init__(self, compiled: xgrammar.CompiledGrammar, vocab_size: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._words = -(-vocab_size // 32)
        self._mask: NDArray[np.uint8] | None = None
        self._seconds = 0.0

    def prepare(self, token: int | None, deadline: float) -> bool:
        if time.monotonic() > deadline:
            return False
        if token is None:
            self._find_mask()
        return True

    def skip_known(self, token_ids: Sequence[int]) -> int:
        return 0

    def accept_token(self, token: int) -> bool:
        self._mask = None
        return bool(self._matcher.accept_token(token))

    def accept_bytes(self, data: bytes) -> bool:
        self._mask = None
        return bool(not data or self._matcher.accept_string(data))

    def is_completed(self, after: bytes = b"") -> bool:
        matcher = self._matcher.fork() if after else self._matcher
        return bool((not after or matcher.accept_string(after)) and matcher.is_completed())

    def mask(self) -> NDArray[np.uint8]:
        mask = self._find_mask()
        if self._seconds > MAX_MACRO_MASK_SECONDS:
            raise too_costly(f"{MAX_MACRO_MASK_SECONDS} s of XGrammar's time for one token")
        return mask

    def _find_mask(self) -> NDArray[np.uint8]:
        if self._mask is None:
            words, start = np.empty((1, self._words), np.int32), time.thread_time()
            self._matcher.fill_next_token_bitmask(words)
            self._mask, self._seconds = words.view(np.uint8)[0], time.thread_time() - start
        return self._mask

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._matcher = self._matcher.fork()
        return twin
