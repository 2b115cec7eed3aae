"""`Markers`: a chat format's markers, in the tokens of one vocabulary.

A marker matches by id where the tokenizer has a control token for it, so a model that spells it out
in ordinary tokens has written text. Elsewhere it matches as text.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from endstop.contract.params import SamplingParams
from endstop.contract.reasoning import (
    Phase,
    Piece,
    Place,
    PromptReasoning,
    ReasoningFormat,
    ReasoningReader,
)

_BY_ID = b"\xff"  # no text has this byte


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, which finds the longest of the texts at the first place."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def split_marker(text: str, ids: Mapping[str, int]) -> tuple[Piece, ...]:
    """The text, with the id in the place of each of these tokens."""
    pieces = any_of(each for each in ids if each in text).split(text)
    return tuple(ids.get(piece, piece) for piece in pieces if piece)


class Markers:
    """Which markers match by id, and where a prompt leaves the reasoning."""

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        special_token_ids: Collection[int],
        *,
        reasoning: ReasoningFormat | None = None,
        ids: Mapping[str, int] | None = None,
        control_token_ids: Collection[int] = (),
        closer_ids: Sequence[int] = (),
        turn_opener: str = "",
    ) -> None:
        self.reasoning = reasoning or ReasoningFormat()
        self.ids = dict(ids or {})  # of the control tokens that are part of a marker, by their text
        self.special_ids = {k: token for k, token in self.ids.items() if token in special_token_ids}
        self._token_bytes, self._closer_ids = token_bytes, tuple(closer_ids)
        self._readers: dict[tuple[int, ...], ReasoningReader] = {}
        self._by_id = self._reader(self.ids)
        self._turn_ends = frozenset({*special_token_ids, *control_token_ids} - self._by_id.ids)
        self._turn_opener = turn_opener.encode()

    def ids_under(self, params: SamplingParams) -> Mapping[str, int]:
        """The markers that match by id in a request.

        A grammar can't tell a token that is not special from its spelling. So where one is in
        force, such a marker matches as text.
        """
        if not params.constraint:
            return self.ids
        free = self.reasoning.closer if params.constraint_scope == "answer" else ""
        return self.special_ids | {text: token for text, token in self.ids.items() if text in free}

    def reader(self, params: SamplingParams) -> ReasoningReader:
        return self._reader(self.ids_under(params))

    def of_prompt(self, token_ids: Sequence[int], params: SamplingParams) -> PromptReasoning:
        reader, start = self.reader(params), Place()
        if self.ends_in_reasoning(token_ids):
            # The prompt may end in the middle of a closer.
            last = token_ids[-len(self.reasoning.closer.encode()) :]
            start = Place(Phase.REASONING)
            for token in last:
                start = Place(Phase.REASONING, reader.step(start, token)[0].matched)
        return PromptReasoning(reader, start, self._closer_ids)

    def ends_in_reasoning(self, token_ids: Sequence[int]) -> bool:
        """Whether the prompt's last turn has an opener with no closer after it."""
        start = len(token_ids)
        while start and token_ids[start - 1] not in self._turn_ends:
            start -= 1
        by_id, reader = self._by_id.ids, self._by_id
        turn = self._spelled(
            [token if token in by_id else self._token_bytes[token] for token in token_ids[start:]]
        )
        opened = turn.rfind(self._spelled(reader.opener))
        closed = turn.rfind(self._spelled(reader.closer))
        # A template without control tokens shows its turns by their text alone.
        return opened > max(closed, turn.rfind(self._turn_opener) if self._turn_opener else -1)

    def _reader(self, ids: Mapping[str, int]) -> ReasoningReader:
        if (key := tuple(ids.values())) not in self._readers:
            pair = (split_marker(m, ids) for m in (self.reasoning.opener, self.reasoning.closer))
            self._readers[key] = ReasoningReader(self._token_bytes, *pair)
        return self._readers[key]

    def _spelled(self, pieces: Iterable[Piece | bytes]) -> bytes:
        return b"".join(
            each
            if isinstance(each, bytes)
            else each.encode()
            if isinstance(each, str)
            else b"%s%d%s" % (_BY_ID, each, _BY_ID)
            for each in pieces
        )
