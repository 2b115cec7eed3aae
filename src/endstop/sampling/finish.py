"""Finish reasons where the tokens are: one path for greedy, sampled, drafted and beam tokens."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.contract.sample import Sample
from endstop.contract.stop_automaton import stop_automaton
from endstop.contract.vocabulary import Vocabulary
from endstop.kernels import layout as at
from endstop.sampling.transfer import index_tensor, to_device

# (token ids, drafts, runs, tables, byte starts, token bytes, judgements): see kernels/layout.py.
FinishKernel = Callable[..., None]
_Stops = tuple[tuple[str, ...], frozenset[int]]


class Run(NamedTuple):
    """One sequence's next tokens: one for each of `draft`, and one more."""

    sample: Sample
    state: int  # of the stop automaton
    position: int
    draft: Sequence[int] = ()


class Finisher:
    """Runs the finish kernel, which checks stop ids, stop strings and length on the device."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, device: torch.device, kernel: FinishKernel
    ) -> None:
        self._device, self._kernel = device, kernel
        lengths = [0, *map(len, vocabulary.token_bytes), *[0] * (size - vocabulary.vocab_size)]
        joined = bytearray(b"".join(vocabulary.token_bytes) + b"\0")
        self._byte_starts = to_device(np.cumsum(lengths, dtype=np.int32), device)
        self._token_bytes = to_device(np.frombuffer(joined, np.uint8), device)
        self._offsets: dict[_Stops, int] = {}
        self._tables = torch.empty(0)

    def judge(self, token_ids: torch.Tensor, runs: Sequence[Run]) -> torch.Tensor:
        """[runs, 3]: how many tokens each keeps, why it ends, and its new state.

        `token_ids` holds the runs' tokens in order. A run keeps them up to its end, or up to and
        including the first that is not as drafted.
        """
        stops = [(run.sample.params.stop, run.sample.ending_ids) for run in runs]
        if not self._offsets.keys() >= set(stops):
            self._upload(set(stops))
        table, drafted = [], list[int]()
        for run, own in zip(runs, stops, strict=True):
            limits = run.sample.params.min_tokens, run.sample.max_tokens
            extent = len(drafted), len(run.draft) + 1
            table.append((self._offsets[own], run.state, run.position, *limits, *extent))
            drafted += [*run.draft, -1]
        judgements = token_ids.new_empty(len(runs), at.JUDGEMENT_WIDTH, dtype=torch.int32)
        if runs:
            drafts = index_tensor(drafted, self._device)
            rows = to_device(np.array(table, np.int32), self._device)
            vocabulary = self._byte_starts, self._token_bytes
            self._kernel(token_ids, drafts, rows, self._tables, *vocabulary, judgements)
        return judgements

    def _upload(self, in_use: set[_Stops]) -> None:
        tables = {stops: _stop_table(*stops) for stops in in_use}
        starts = np.cumsum([0, *map(len, tables.values())]).tolist()
        self._offsets = dict(zip(tables, starts, strict=False))
        self._tables = to_device(np.concatenate(list(tables.values())), self._device)


@lru_cache(maxsize=256)
def _stop_table(stop_strings: tuple[str, ...], ending_ids: frozenset[int]) -> NDArray[np.int32]:
    automaton = stop_automaton(stop_strings)
    nodes = np.zeros((len(automaton.children), at.NODE_WIDTH), np.int32)
    nodes[:, at.NODE_FALLBACK] = automaton.fallback
    nodes[:, at.NODE_MATCHES] = [stop is not None for stop in automaton.match]
    firsts, siblings, labels = ([0] * len(nodes) for _ in range(3))  # quicker to fill than arrays
    for state, children in enumerate(automaton.children):
        for byte, child in children.items():
            labels[child], siblings[child], firsts[state] = byte, firsts[state], child
    nodes[:, at.NODE_CHILD], nodes[:, at.NODE_SIBLING], nodes[:, at.NODE_BYTE] = (
        firsts,
        siblings,
        labels,
    )
    return np.concatenate([np.array([len(ending_ids), *ending_ids], np.int32), nodes.ravel()])
