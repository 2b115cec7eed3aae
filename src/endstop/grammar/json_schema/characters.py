"""Sets of characters, as sorted ranges of code points."""

import functools

import regex

from endstop.grammar.rules import LAST_CHARACTER, Ranges, complement, joined

ALL: Ranges = ((0, LAST_CHARACTER),)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return complement(joined(complement(first) + complement(second)))


def of(characters: str) -> Ranges:
    return joined((ord(each), ord(each)) for each in characters)


def size(ranges: Ranges) -> int:
    return sum(high - low + 1 for low, high in ranges)


@functools.lru_cache(maxsize=256)
def matching(character_class: str) -> Ranges:
    """What a class of the `regex` package matches, which has Unicode's tables."""
    runs = regex.finditer(f"{character_class}+", _every_character(), concurrent=True)
    return tuple((run.start(), run.end() - 1) for run in runs)


def as_regex(ranges: Ranges) -> str:
    listed = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    return f"[{listed}]" if ranges else "(?:(?!))"


@functools.cache
def _every_character() -> str:
    return "".join(chr(code) for code in range(LAST_CHARACTER + 1))
