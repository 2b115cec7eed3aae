"""The parser's states as a deterministic automaton, built only as far as sequences go."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from endstop.grammar.budget import TokenBudget, too_costly
from endstop.grammar.network import Network
from endstop.grammar.parser import Items, Moves, Parser
from endstop.grammar.token_trie import TokenTrie

_MAX_BYTES = 64 << 20  # past this, all that is known is dropped and found again when needed
_BYTES_PER_ITEM, _BYTES_PER_STATE = 200, 600
_DEAD, _NOT_YET = 0, -1
STRIDE = 64  # tokens between the states that are kept for replaying an output
_MAX_STRIDES = 1 << 14


class Automaton:
    """One grammar's states, moves and masks, shared by its sequences on any thread."""

    def __init__(self, network: Network, trie: TokenTrie) -> None:
        self._network, self._trie = network, trie
        self._lock = threading.Lock()
        self._strides: OrderedDict[tuple[Items, tuple[int, ...]], Items] = OrderedDict()
        self._forget()
        self.start = self._parser.start

    def _forget(self) -> None:
        """A state stays valid after this, since it holds all of its own items."""
        self._parser = Parser(self._network)
        self._moves: dict[Items, Moves] = {}
        self._masks: dict[Items, NDArray[np.uint8]] = {}
        # A row of 256 for each state that a mask has met. Its cells hold where other rows start.
        self._table = np.zeros(256, np.int32)
        self._row_starts: dict[Items, int] = {}
        self._row_states = [self._parser.start]  # the dead state's row is never looked up

    @property
    def item_count(self) -> int:
        return self._parser.size

    @property
    def size_bytes(self) -> int:
        items = self.item_count + len(self._network.nodes)
        states = len(self._moves) + len(self._strides)
        masks = len(self._masks) * len(self._trie.spellings) // 8
        return items * _BYTES_PER_ITEM + states * _BYTES_PER_STATE + masks + self._table.nbytes

    @contextmanager
    def _working(self, budget: TokenBudget) -> Iterator[None]:
        with self._lock:
            fixed = len(self._network.nodes) * _BYTES_PER_ITEM
            if not budget.spent and self.size_bytes - fixed > _MAX_BYTES:
                self._forget()
            try:
                yield
            except RecursionError:
                raise too_costly("Python's recursion limit allows") from None

    def moves(self, state: Items, budget: TokenBudget) -> Moves:
        if moves := self._moves.get(state):
            return moves
        with self._working(budget):
            return self._find_moves(state, budget)

    def _find_moves(self, state: Items, budget: TokenBudget) -> Moves:
        if state not in self._moves:
            self._moves[state] = self._parser.moves(state, budget)
        return self._moves[state]

    def after_bytes(self, state: Items, data: bytes, budget: TokenBudget) -> Items | None:
        for byte in data:
            for allowed, following in self.moves(state, budget).by_bytes:
                if allowed >> byte & 1:
                    state = following
                    break
            else:
                return None
        return state

    def after_token(self, state: Items, token: int, budget: TokenBudget) -> Items | None:
        if not (spelling := self._trie.spellings[token]):
            return None
        as_text = self.after_bytes(state, spelling, budget)
        by_id = [item for ids, item in self.moves(state, budget).by_token if token in ids]
        if not by_id:
            return as_text
        with self._working(budget):
            budget.begin_byte()
            return self._parser.state([*by_id, *(as_text.items if as_text else ())], budget)

    def stride(self, state: Items, tokens: tuple[int, ...], end: Items | None) -> Items | None:
        """Where these tokens were seen to lead from this state. The first `end` given is kept."""
        with self._lock:
            if end := self._strides.pop((state, tokens), end):
                self._strides[state, tokens] = end
            if len(self._strides) > _MAX_STRIDES:
                self._strides.popitem(last=False)
            return end

    def mask(self, state: Items, budget: TokenBudget) -> NDArray[np.uint8]:
        """A bit for each token that may come next."""
        if (mask := self._masks.get(state)) is None:
            with self._working(budget):
                budget.check_turn()
                mask = self._masks[state] = np.packbits(
                    self._allowed(state, budget), None, "little"
                )
        return mask

    def _allowed(self, state: Items, budget: TokenBudget) -> NDArray[np.bool_]:
        trie = self._trie
        rows = np.zeros(trie.node_count, np.int32)  # of the state at each node of the trie
        rows[0] = self._row_start(state)
        for nodes, parents, last_bytes in trie.levels:
            cells = rows.take(parents) + last_bytes
            found = self._table.take(cells)
            if found.min() == _NOT_YET:
                missing = cells[found == _NOT_YET] >> 8
                lowest = int(missing.min())
                for row in np.flatnonzero(np.bincount(missing - lowest)).tolist():
                    self._fill_row(lowest + row, budget)
                found = self._table.take(cells)
            if not np.count_nonzero(found):
                break
            rows[nodes] = found
        allowed: NDArray[np.bool_] = rows.take(trie.node_of_token) != _DEAD
        by_token = self._find_moves(state, budget).by_token
        allowed[[token for ids, _ in by_token for token in ids]] = True
        return allowed & trie.is_spelled

    def _row_start(self, state: Items) -> int:
        if state not in self._row_starts:
            self._row_starts[state] = start = 256 * len(self._row_states)
            self._row_states.append(state)
            if start == len(self._table):
                self._table = np.concatenate([self._table, np.full(start, _NOT_YET, np.int32)])
        return self._row_starts[state]

    def _fill_row(self, row: int, budget: TokenBudget) -> None:
        by_bytes = self._find_moves(self._row_states[row], budget).by_bytes
        starts = np.array([self._row_start(state) for _, state in by_bytes], np.int32)
        packed = b"".join([allowed.to_bytes(32, "little") for allowed, _ in by_bytes])
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").reshape(-1, 256)
        self._table[256 * row : 256 * (row + 1)] = starts @ bits
        budget.spend(8 * len(by_bytes))  # so that the budget bounds the table's memory too
