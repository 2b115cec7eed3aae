"""How characters are written inside a JSON string: as themselves, or as escapes."""

import functools
from collections.abc import Iterator

from endstop.grammar.json_schema import characters
from endstop.grammar.json_schema.characters import intersection
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, character_class, text
from endstop.grammar.rules import LAST_CHARACTER, Ranges

QUOTE, BACKSLASH = text('"'), text("\\")
UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, LAST_CHARACTER))

_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t/', '"\\bfnrt/', strict=True))
_NOT_PRINTABLE_ASCII: Ranges = ((0, 0x1F), (0x7F, LAST_CHARACTER))
_ONE_UNIT: Ranges = ((0, 0xD7FF), (0xE000, 0xFFFF))
_TWO_UNITS: Ranges = ((0x10000, LAST_CHARACTER),)
_MAX_ESCAPED_RANGES = 16  # a class such as \p{L} has hundreds


class Spelling:
    def __init__(self, rules: RuleWriter) -> None:
        self._rules = rules
        self.of = functools.cache(self._of)

    def _of(self, ranges: Ranges) -> list[Symbols]:
        """The ways to write one of these characters."""
        plain = intersection(ranges, UNESCAPED)
        return [*([(character_class(plain),)] if plain else []), *self.escapes(ranges)]

    def escapes(self, ranges: Ranges) -> list[Symbols]:
        """Printable ASCII is escaped only where it must be, unless any character may come."""
        is_free = ranges == characters.ALL
        letters = "".join(
            letter
            for character, letter in _SHORT_ESCAPES.items()
            if intersection(ranges, characters.of(character)) and (is_free or letter != "/")
        )
        coded = ranges if is_free else intersection(ranges, _NOT_PRINTABLE_ASCII)
        if len(coded) > _MAX_ESCAPED_RANGES:
            coded = intersection(coded, ((0, 0x1F),))
        endings = [(character_class(characters.of(letters)),)] if letters else []
        units = [u for low, high in intersection(coded, _ONE_UNIT) for u in code_units(low, high)]
        if intersection(coded, _TWO_UNITS) == _TWO_UNITS:
            [high_half], [low_half] = code_units(0xD800, 0xDBFF), code_units(0xDC00, 0xDFFF)
            units.append((*high_half, BACKSLASH, *low_half))
        return [(BACKSLASH, self._rules.define([*endings, *units]))] if endings or units else []


def code_units(low: int, high: int) -> Iterator[Symbols]:
    """`u` and four hex digits, in either case, for each number in the range."""
    while low <= high:
        free = max(n for n in range(4) if low % 16**n == 0 and low + 16**n - 1 <= high)
        digits = [range(digit := int(each, 16), digit + 1) for each in f"{low:04x}"[: 4 - free]]
        count = min(16 - digits[-1].start, (high + 1 - low) // 16**free)
        digits[-1] = range(digits[-1].start, digits[-1].start + count)
        spelled = ("".join(f"{n:x}{n:X}" for n in each) for each in digits + [range(16)] * free)
        yield (text("u"), *(character_class(characters.of(each)) for each in spelled))
        low += count * 16**free
