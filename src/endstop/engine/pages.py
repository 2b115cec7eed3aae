"""The pool of KV cache pages. It counts pages and holds no tensors."""

from endstop.engine.sequence import Tokens

PAGE_TOKENS = 16


class PagePool:
    def __init__(self, page_count: int) -> None:
        self.page_count = page_count
        # Freed pages are used again first, so the memory of the others is never touched.
        self._free = list(reversed(range(page_count)))

    def can_hold(self, sequence: Tokens, token_count: int) -> bool:
        return self._missing(sequence, token_count) <= len(self._free)

    def grow(self, sequence: Tokens, token_count: int) -> None:
        sequence.pages += [self._free.pop() for _ in range(self._missing(sequence, token_count))]

    def release(self, sequence: Tokens) -> None:
        self._free += reversed(sequence.pages)
        sequence.pages, sequence.computed, sequence.native_cache = [], 0, None

    @staticmethod
    def _missing(sequence: Tokens, token_count: int) -> int:
        return -(-token_count // PAGE_TOKENS) - len(sequence.pages)
