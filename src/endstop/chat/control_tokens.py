"""Control tokens that are spelled out in users' text, and how to encode them as the text they are.

Such a spelling is hidden from the template by a mark after its first character. transformers'
`sanitize_control_tokens` is not used: it also hides the reasoning that an assistant's message
carries inline, and older releases lack it.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from endstop.chat.nested import strings_in
from endstop.contract.errors import PromptError

_MARKS = [*map(chr, range(0xFDD2, 0xFDF0))]  # noncharacters
_AS_ID = "\U0010fffe"  # before each control token that is to be encoded as its id


def unused_mark(value: Any) -> str:
    text = "".join(strings_in(value))
    for mark in _MARKS:
        if not any(each in text for each in _spellings(mark)):
            return mark
    raise PromptError("The messages hold all of Unicode's noncharacters. Remove them.")


def without_mark(text: str, mark: str) -> str:
    for spelling in _spellings(mark):
        text = text.replace(spelling, "")
    return text


class ControlTokens:
    """The special tokens, and the other added tokens that a chat format gives a meaning."""

    def __init__(self, tokenizer: Any, ids: Mapping[str, int]) -> None:
        self._tokenizer, self.ids = tokenizer, ids
        self.pattern = re.compile(
            _by_prefix(sorted(text for text in ids if len(text) > 1)) or "(?!)"
        )

    def hidden(self, text: str, mark: str) -> str:
        """Until none is left, since one token may stand inside another."""
        count = 1
        while count:
            text, count = self.pattern.subn(lambda found: found[0][0] + mark + found[0][1:], text)
        return text

    def encode(self, text: str, mark: str) -> list[int]:
        """The hidden spellings become ordinary tokens, as one text with what stands around them."""
        if _AS_ID in text:
            raise PromptError("The messages hold the noncharacter U+10FFFE. Remove it.")
        tokenizer, own_ids = self._without_control_tokens
        text = without_mark(self.pattern.sub(rf"{_AS_ID}\g<0>", text), mark)
        [encoding] = tokenizer.encode_batch([text], add_special_tokens=False)  # frees the GIL
        if spelled := set(encoding.ids) & set(self.ids.values()) - own_ids.keys():
            raise PromptError(f"This tokenizer makes the control token {min(spelled)} from text.")
        return [own_ids.get(token, token) for token in encoding.ids]

    @cached_property
    def _without_control_tokens(self) -> tuple[Any, dict[int, int]]:
        """A twin in which each has another spelling, and the real id for each of its added ones."""
        from tokenizers import AddedToken, Tokenizer

        if not self._tokenizer.is_fast:
            raise PromptError("escape_control_tokens needs a fast tokenizer. Add a tokenizer.json.")
        real = self._tokenizer.backend_tokenizer
        twin: Any = Tokenizer(real.model)
        for part in ("normalizer", "pre_tokenizer"):
            if getattr(real, part):
                setattr(twin, part, getattr(real, part))
        added = {}
        for token, each in real.get_added_tokens_decoder().items():
            flags = {name: getattr(each, name) for name in ("lstrip", "rstrip", "normalized")}
            is_control = self.pattern.fullmatch(each.content)
            added[token] = AddedToken(_AS_ID * bool(is_control) + each.content, **flags)
        twin.add_tokens(list(added.values()))
        return twin, {twin.token_to_id(each.content): token for token, each in added.items()}


def _spellings(mark: str) -> tuple[str, str]:
    """A template may write it through JSON or Python's repr."""
    return mark, ascii(mark)[1:-1]


def _by_prefix(texts: Iterable[str]) -> str:
    """A pattern for sorted texts, as a tree. A flat one would try a thousand at each `<`."""
    branches, may_end = list[str](), False
    for first, group in groupby(texts, lambda text: text[:1]):
        if first:
            branches.append(re.escape(first) + _by_prefix([text[1:] for text in group]))
        may_end |= not first
    if len(branches) == 1 and not may_end:
        return branches[0]
    return f"(?:{'|'.join(branches)}){'?' * may_end}" if branches else ""
