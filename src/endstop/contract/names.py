"""Suggestions for mistyped names, and short quotes of users' values for messages."""

import difflib
import re
import reprlib
from collections.abc import Iterable

_NEAR_MISS_SIMILARITY = 0.8

_quoter = reprlib.Repr()
_quoter.maxstring = _quoter.maxother = 80
_quoter.maxlevel = 2


def quote(value: object) -> str:
    text = _quoter.repr(value)
    return text if len(text) <= 160 else text[:157] + "..."


def snake_case(name: str) -> str:
    """Spell `Max Tokens`, `max-tokens` and `maxTokens` as `max_tokens`."""
    return re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def near_miss(
    name: str, known: Iterable[str], similarity: float = _NEAR_MISS_SIMILARITY
) -> str | None:
    """The known name that `name` is most likely a slip for."""
    matches = difflib.get_close_matches(snake_case(name[:100]), list(known), 1, similarity)
    return matches[0] if matches else None


def unknown_name(kind: str, name: object, known: Iterable[str], aliases: Iterable[str] = ()) -> str:
    """A message that suggests the nearest name, or lists the known ones when none is near."""
    names = list(known)
    nearest = near_miss(str(name), [*names, *aliases], similarity=0.55)
    hint = f"Did you mean {nearest!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return f"Unknown {kind} {quote(name)}. {hint}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
