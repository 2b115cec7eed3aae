"""Sets of characters, as sorted ranges of code points."""

import functools
from collections.abc import Iterable

import regex

Ranges = tuple[tuple[int, int], ...]  # both ends are included
LAST = 0x10FFFF
ALL: Ranges = ((0, LAST),)


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), LAST]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return complement(union(complement(first) + complement(second)))


def of(characters: str) -> Ranges:
    return union((ord(each), ord(each)) for each in characters)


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
    return "".join(chr(code) for code in range(LAST + 1))
