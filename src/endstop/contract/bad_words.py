"""`BadWordIds`: the tokens of bad words, indexed so that a step's cost does not grow with them."""

from collections.abc import Iterable, Sequence


class BadWordIds(tuple[tuple[int, ...], ...]):
    """Each spelling's token ids. A spelling's last token is banned after its others."""

    def __init__(self, spellings: Iterable[tuple[int, ...]] = ()) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for spelling in self:
            self._last_tokens.setdefault(spelling[:-1], []).append(spelling[-1])
        self._lengths = sorted(set(map(len, self._last_tokens)))

    def banned_after(self, output: Sequence[int]) -> list[int]:
        banned: list[int] = []
        for length in self._lengths:
            if length <= len(output):
                banned += self._last_tokens.get(tuple(output[len(output) - length :]), ())
        return banned
