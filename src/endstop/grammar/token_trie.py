"""A vocabulary as a trie in arrays, so that NumPy can run every token through an automaton."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from endstop.contract.vocabulary import Vocabulary

# No text has this byte, so a token spelled with it is allowed only where it is named by id.
_NOT_TEXT = b"\xff"
_Level = tuple[slice, NDArray[np.intp], NDArray[np.intp]]


class TokenTrie:
    """Node 0 is the root, and the nodes of each depth follow those of the depth before."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.spellings = [
            _NOT_TEXT if token in vocabulary.special_token_ids else data
            for token, data in enumerate(vocabulary.token_bytes)
        ]
        lengths = np.fromiter(map(len, self.spellings), np.intp)
        self.is_spelled = lengths > 0
        self.node_of_token = np.zeros(len(lengths), np.intp)
        self.node_count = 1
        self.levels = list(self._levels(lengths))  # each one's nodes, their parents and bytes

    def _levels(self, lengths: NDArray[np.intp]) -> Iterator[_Level]:
        data, starts = np.frombuffer(b"".join(self.spellings), np.uint8), lengths.cumsum() - lengths
        tokens = np.arange(len(lengths))
        for depth in range(lengths.max()):
            tokens = tokens[lengths[tokens] > depth]
            edges = self.node_of_token[tokens] * 256 + data[starts[tokens] + depth]
            edges, places = np.unique(edges, return_inverse=True)
            self.node_of_token[tokens] = self.node_count + places
            yield slice(self.node_count, self.node_count + len(edges)), edges // 256, edges % 256
            self.node_count += len(edges)
