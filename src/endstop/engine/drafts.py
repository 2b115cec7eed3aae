"""Speculative decoding: drafting a sequence's next tokens. A draft changes only the speed."""

from array import array
from typing import Protocol

from endstop.contract.params import FILTERS, SamplingParams
from endstop.engine.pages import PagePool
from endstop.engine.runner import Runner
from endstop.engine.sequence import Sequence, Span, Tokens
from endstop.sampling.batch import sample_batch
from endstop.sampling.devices import kernels_for
from endstop.sampling.row import Row

_LONGEST_MATCH, _SHORTEST_MATCH = 4, 2


class Drafter(Protocol):
    """Proposes draft tokens for speculative decoding."""

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to the wanted number of tokens for each sequence."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


class PromptLookup:
    """Guesses that the last few tokens go on as they did the time before."""

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {each: _continuation(each.token_ids, count) for each, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        """It keeps nothing."""


def _continuation(token_ids: list[int], count: int) -> list[int]:
    packed = array("i", token_ids)
    data, width = packed.tobytes(), packed.itemsize
    for length in range(min(_LONGEST_MATCH, len(token_ids) - 1), _SHORTEST_MATCH - 1, -1):
        tail = data[-length * width :]
        found = data.rfind(tail, 0, len(data) - width)
        while found > 0 and found % width:
            found = data.rfind(tail, 0, found + len(tail) - 1)
        if found >= 0:
            following = token_ids[found // width + length :]
            # A match near the end is a loop, which goes on by repeating.
            return [following[i % len(following)] for i in range(count)]
    return []


class DraftModel:
    """Samples a small model with the target's own noise, so that the two agree when they can."""

    def __init__(
        self, runner: Runner, page_count: int, context_length: int, vocab_size: int
    ) -> None:
        runner.reserve(page_count)
        self._runner, self._pool = runner, PagePool(page_count, shares_prefixes=True)
        self._context_length, self._vocab_size = context_length, vocab_size
        self._shadows: dict[Sequence, Tokens] = {}

    def propose(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {s: [] for s, n in wanted.items() if self._follow(s, n)}
        while drafting := [each for each, draft in drafts.items() if len(draft) < wanted[each]]:
            shadows = [self._shadows[each] for each in drafting]
            spans = [Span(s, s.computed, len(s.token_ids), len(s.token_ids) - 1) for s in shadows]
            logits = self._runner.run(spans)[:, : self._vocab_size]
            rows = [_draft_row(each, len(drafts[each])) for each in drafting]
            drawn = sample_batch(logits, rows, kernels_for(logits.device).sample).token_ids
            for sequence, shadow, token in zip(drafting, shadows, drawn.tolist(), strict=True):
                shadow.computed = len(shadow.token_ids)
                shadow.token_ids.append(max(token, 0))
                drafts[sequence].append(max(token, 0))
        for sequence in drafts:
            self._pool.publish(self._shadows[sequence], len(sequence.token_ids))
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._pool.release(shadow)

    def _follow(self, sequence: Sequence, count: int) -> bool:
        """Match the draft model's copy of the sequence to the accepted tokens, and make room."""
        token_ids = sequence.token_ids
        if len(token_ids) + count > self._context_length or max(token_ids) >= self._vocab_size:
            return False
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = Tokens(list(token_ids), sequence.root_key)
            self._pool.adopt_prefix(shadow, len(token_ids) - 1)
        shadow.computed = min(shadow.computed, len(token_ids) - 1)
        while shadow.token_ids[: shadow.computed] != token_ids[: shadow.computed]:
            shadow.computed -= 1
        shadow.token_ids = list(token_ids)
        return self._pool.grow(shadow, len(token_ids) + count)


def _draft_row(sequence: Sequence, drafted: int) -> Row:
    params = sequence.sample.params
    filters = {name: getattr(params, name) for name in ("temperature", *FILTERS)}
    position = len(sequence.output_token_ids) + drafted
    return Row(SamplingParams(**filters), params.seed or 0, position)
