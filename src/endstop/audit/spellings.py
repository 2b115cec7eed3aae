"""The ways in which a tokenizer can spell one text."""

from functools import lru_cache

from endstop.checkpoint import Checkpoint

MOST_SPELLINGS = 12
_TOKENS_AHEAD, _LONGEST_TOKEN = 8, 64
_MOST_ADDED_AT_THE_START = 3


class Spellings:
    """A model can sample any spelling. Encoding gives only one, the *canonical* one."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._ids = checkpoint, _ids_by_bytes(checkpoint)

    def other_first_tokens(self, token_ids: list[int], position: int) -> list[int]:
        """The other tokens that could begin the text from `position` on, longest first."""
        text = self._checkpoint.bytes_of(token_ids[position : position + _TOKENS_AHEAD])
        found = [self._ids.get(text[:n]) for n in range(min(len(text), _LONGEST_TOKEN), 0, -1)]
        return [each for each in found if each is not None and each != token_ids[position]]

    def is_canonical(self, token_ids: list[int]) -> bool:
        """Its two ends are let off: encoding may add a space there, or the ids be cut short."""
        again, inner = self._encoded_again(token_ids), token_ids[1:-1]
        starts = range(_MOST_ADDED_AT_THE_START)
        return any(again[start : start + len(inner)] == inner for start in starts)

    def are_kept(self, pairs: list[list[int]]) -> list[bool]:
        """Whether each pair's second token is still there after decoding and encoding."""
        texts = list(map(self._checkpoint.text_of, pairs))
        encoded = self._checkpoint.tokenizer(texts, add_special_tokens=False)["input_ids"]
        return [again[-1:] == pair[-1:] for pair, again in zip(pairs, encoded, strict=True)]

    def _encoded_again(self, token_ids: list[int]) -> list[int]:
        return self._checkpoint.encode(self._checkpoint.text_of(token_ids))


@lru_cache(maxsize=1)
def _ids_by_bytes(checkpoint: Checkpoint) -> dict[bytes, int]:
    known = checkpoint.token_bytes[: checkpoint.model_vocab_size]
    return {data: token for token, data in enumerate(known)}
