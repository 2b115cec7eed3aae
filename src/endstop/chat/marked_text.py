"""Text in which a marker that came as its own token differs from the same marker spelled out.

Such a marker has `MARK` before it. That is one of Unicode's noncharacters, and is escaped where a
model writes it.
"""

import re
from collections.abc import Iterable

from endstop.contract.markers import any_of

MARK, _ESCAPE = "\ufdd0", "\ufdd1"
_MARKS = re.compile(f"{MARK}({_ESCAPE})?")


def escaped(text: str) -> str:
    return text.replace(MARK, MARK + _ESCAPE)


def marked(text: str, by_id: Iterable[str]) -> str:
    """The text as it is when each of these markers in it comes as its token."""
    return any_of(each for each in by_id if each in text).sub(rf"{MARK}\1", escaped(text))


def unmarked(text: str) -> str:
    return _MARKS.sub(lambda found: MARK if found[1] else "", text) if MARK in text else text
