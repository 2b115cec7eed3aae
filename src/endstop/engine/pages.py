"""The pool of KV cache pages. It counts pages and holds no tensors.

A full page is known by the cache key of the tokens up to its end, so sequences that begin alike
share pages. A page that nobody uses keeps its content until the room is needed.
"""

from collections import OrderedDict

from endstop.contract.model_input import PAGE_TOKENS, extend_key
from endstop.engine.sequence import Tokens


class PagePool:
    """Hands out KV cache pages, and is the prefix cache."""

    def __init__(self, page_count: int, shares_prefixes: bool) -> None:
        self.page_count = page_count
        self._shares_prefixes = shares_prefixes
        self._users = [0] * page_count
        # Freed pages are used again first, so the memory of the others is never touched.
        self._empty = list(reversed(range(page_count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # shareable, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def grow(self, sequence: Tokens, token_count: int) -> bool:
        """Give the sequence pages for this many tokens, if there are enough."""
        missing = -(-token_count // PAGE_TOKENS) - len(sequence.pages)
        if missing > len(self._empty) + len(self._idle):
            return False
        for _ in range(missing):
            if self._empty:
                page = self._empty.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._page_of[self._key_of.pop(page)]
            self._users[page] = 1
            sequence.pages.append(page)
        return True

    def adopt_prefix(self, sequence: Tokens, first_to_compute: int) -> None:
        """Give a sequence with no pages those that already hold its beginning."""
        while self._page_of and len(sequence.pages) * PAGE_TOKENS < first_to_compute:
            key = self._next_key(sequence)
            if (page := self._page_of.get(key)) is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            sequence.pages.append(page)
            sequence.page_keys.append(key)
        # A position whose logits are wanted is computed again, and writes what is there already.
        sequence.computed = min(len(sequence.pages) * PAGE_TOKENS, first_to_compute)

    def publish(self, sequence: Tokens, token_count: int) -> None:
        """Offer the pages that these tokens fill.

        They may be shared in the very step that computes them, since each layer stores all its
        keys and values before it attends.
        """
        while self._shares_prefixes and len(sequence.page_keys) < token_count // PAGE_TOKENS:
            key, page = self._next_key(sequence), sequence.pages[len(sequence.page_keys)]
            if key not in self._page_of and page not in self._key_of:
                self._page_of[key], self._key_of[page] = page, key
            sequence.page_keys.append(key)

    def release(self, sequence: Tokens) -> None:
        for page in reversed(sequence.pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)
        sequence.drop_cache()

    def forget_prefixes(self) -> None:
        """For when the pages' contents cannot be trusted."""
        self._empty += self._idle
        for table in (self._idle, self._page_of, self._key_of):
            table.clear()

    @staticmethod
    def _next_key(sequence: Tokens) -> bytes:
        start = len(sequence.page_keys) * PAGE_TOKENS
        earlier = sequence.page_keys[-1] if start else sequence.root_key
        return extend_key(earlier, sequence.token_ids[start : start + PAGE_TOKENS])
