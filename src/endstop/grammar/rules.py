"""A grammar as a tree. Every kind of constraint is read into this form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

LAST_CHARACTER = 0x10FFFF
Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and apart


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Characters:
    """Any one character in these ranges."""

    ranges: Ranges


@dataclass(slots=True)
class Tokens:
    """One of these tokens, whatever its text."""

    ids: frozenset[int]


@dataclass(slots=True)
class Name:
    name: str


@dataclass(slots=True)
class Series:
    parts: "list[Expression]"


@dataclass(slots=True)
class Choice:
    parts: "list[Expression]"


@dataclass(slots=True)
class Repeat:
    body: "Expression"
    low: int
    high: int | None

    @property
    def is_counted(self) -> bool:
        """Whether it is more than `?`, `*` or `+`."""
        return self.low > 1 or self.high not in (1, None)


@dataclass(slots=True)
class Macro:
    """An extension that only XGrammar can run, such as `TagDispatch`, with what it refers to."""

    source: str
    parts: "list[Expression]"


Expression = Text | Characters | Tokens | Name | Series | Choice | Repeat | Macro
Rules = dict[str, Expression]  # it starts at "root"


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and all that is inside it, but not the rules that it names."""
    pending = [expression]
    while pending:
        yield (each := pending.pop())
        if isinstance(each, Repeat):
            pending.append(each.body)
        elif isinstance(each, Series | Choice | Macro):
            pending += each.parts


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), LAST_CHARACTER]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def utf8_blocks(low: int, high: int) -> Iterator[tuple[int, int]]:
    """Cut a range so that, within a block, each byte of the UTF-8 varies on its own."""
    cuts = [0x80, 0x800, 0x10000]
    for size in (1 << 6, 1 << 12, 1 << 18) if high >= 0x80 else ():
        if low % size:
            cuts.append(low - low % size + size)
        if (high + 1) % size:
            cuts.append(high - high % size)
    cut = next((cut for cut in cuts if low < cut <= high), None)
    if cut is None:
        yield low, high
    else:
        yield from utf8_blocks(low, cut - 1)
        yield from utf8_blocks(cut, high)
