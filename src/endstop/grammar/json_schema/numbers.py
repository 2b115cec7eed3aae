"""Rules for JSON numbers. Bounds and `multipleOf` are followed digit by digit, exactly."""

import functools
import math
from collections.abc import Iterator
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

from endstop.grammar.json_schema import dfa
from endstop.grammar.json_schema.alternatives import Case
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.dfa import Dfa, TooLargeError
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, character_class, text

_EXACT = Context(prec=2000)
_POINT, _ZERO = ord("."), ord("0")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class Numbers:
    def __init__(self, rules: RuleWriter, departures: Departures) -> None:
        self._rules, self._departures = rules, departures
        self._positive = functools.cache(self._uncached_positive)
        digits = rules.reserve()
        rules.fill(digits, [(), ("[0-9]", digits)])
        minus = rules.define([(), (text("-"),)])
        whole = rules.define([(text("0"),), ("[1-9]", digits)])
        fraction = rules.define([(), (text("."), "[0-9]", digits)])
        sign = rules.define([(), (text("+"),), (text("-"),)])
        exponent = rules.define([(), ("[eE]", sign, "[0-9]", digits)])
        self._integer = rules.define([(text("0"),), (minus, "[1-9]", digits)])
        self._number = rules.define([(minus, whole, fraction, exponent)])

    def rule(self, case: Case, whole: bool) -> str:
        steps = [Fraction(each) for each in case.values("multipleOf")]
        if not steps and not any(map(case.values, _BOUNDS)):
            return self._integer if whole else self._number
        step = None
        if steps:
            steps += [Fraction(1)] * whole
            common = math.lcm(*(each.numerator for each in steps))
            step = Fraction(common, math.gcd(*(each.denominator for each in steps)))
        return self._limited(*_closed_range(case, whole), step, whole)

    def _limited(
        self, low: Decimal | None, high: Decimal | None, step: Fraction | None, whole: bool
    ) -> str:
        """Each side of zero is a range of magnitudes. There is no -0."""
        rules, zero = self._rules, Decimal(0)
        alternatives: list[Symbols] = []
        if (low is None or low <= 0) and (high is None or high >= 0):
            alternatives.append((text("0"),))
            if not whole:
                alternatives.append((text("0."), rules.repeat((text("0"),), 1, None)))
        flipped = [None if each is None else each.copy_negate() for each in (high, low)]
        for sign, (least, most) in (((), (low, high)), ((text("-"),), flipped)):
            if most is None or most > 0:
                positive = self._positive(max(least or zero, zero), most, step, whole)
                alternatives.append((*sign, positive))
        return rules.define(alternatives)

    def _uncached_positive(
        self, least: Decimal, most: Decimal | None, step: Fraction | None, whole: bool
    ) -> str:
        automaton = dfa.intersect(_magnitudes(whole), _compared(least, {0, 1} if least else {1}))
        if most is not None:
            automaton = dfa.intersect(automaton, _compared(most, {-1, 0}))
        try:
            automaton = dfa.intersect(automaton, _multiples(step)) if step else automaton
        except TooLargeError:
            self._departures.unenforced.add("multipleOf")
        return self._rules.automaton(automaton, lambda r, _: [(character_class(r),)], end=())


def _closed_range(case: Case, whole: bool) -> tuple[Decimal | None, Decimal | None]:
    """An exclusive bound is moved inwards, far enough that a reader with floats agrees."""
    given = [Decimal(each) for keyword in _BOUNDS for each in case.values(keyword)]
    smallest = min([0, *(each.adjusted() for each in given if each)])

    def inside(bound: Decimal, direction: int) -> Decimal:
        if whole:
            return Decimal(math.floor(bound) + 1 if direction > 0 else math.ceil(bound) - 1)
        place = min(bound.adjusted() - 14, -1) if bound else smallest - 30
        return _EXACT.add(bound, Decimal(direction).scaleb(place))

    lows = [*case.values("minimum"), *(inside(Decimal(b), 1) for b in case.values(_BOUNDS[2]))]
    highs = [*case.values("maximum"), *(inside(Decimal(b), -1) for b in case.values(_BOUNDS[3]))]
    return Decimal(max(lows)) if lows else None, Decimal(min(highs)) if highs else None


def _magnitudes(whole: bool) -> Dfa:
    """JSON's numbers with no sign and no exponent."""
    start, zero, digits, point, fraction = range(5)
    to_point = [] if whole else [(_POINT, _POINT, point)]
    edges = {
        start: [(_ZERO, _ZERO, zero), (_ZERO + 1, _ZERO + 9, digits)],
        zero: to_point,
        digits: [*to_point, (_ZERO, _ZERO + 9, digits)],
        point: [(_ZERO, _ZERO + 9, fraction)],
        fraction: [(_ZERO, _ZERO + 9, fraction)],
    }
    return dfa.explore(start, edges.__getitem__, lambda state: state not in (start, point))


class _Comparison(NamedTuple):
    past_point: bool
    digits: int  # read on this side of the point, as far as that matters
    order: int  # of the first digit that differs from the bound's: -1, 0 or 1


def _compared(bound: Decimal, orders: set[int]) -> Dfa:
    """The magnitudes that are below (-1), equal to (0) or above (1) the bound."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")

    def order_at_point(state: _Comparison) -> int:
        return state.order if state.past_point else _sign(state.digits - len(whole)) or state.order

    def moves(state: _Comparison) -> Iterator[tuple[int, int, _Comparison]]:
        past_point, digits, order = state
        if not past_point:
            yield _POINT, _POINT, _Comparison(True, 0, order_at_point(state))
        wanted = (fraction if past_point else whole)[digits : digits + 1] or "0"
        for code in range(_ZERO, _ZERO + 10):
            found = order or _sign(code - ord(wanted))
            if past_point:
                following = _Comparison(True, 0 if found else min(digits + 1, len(fraction)), found)
            elif digits < len(whole):
                following = _Comparison(False, digits + 1, found)
            else:
                following = _Comparison(False, len(whole), 1)
            yield code, code, following

    def accepts(state: _Comparison) -> bool:
        falls_short = len(fraction) > (state.digits if state.past_point else 0)
        return (order_at_point(state) or -falls_short) in orders

    return dfa.explore(_Comparison(False, 0, 0), moves, accepts)


def _multiples(step: Fraction) -> Dfa:
    """A state is the remainder so far, and the decimals read: -1 before the point."""
    places = next(n for n in range(step.denominator + 1) if 10**n % step.denominator == 0)
    modulus = int(step * 10**places)
    if modulus > dfa.MAX_STATES:
        raise TooLargeError

    def moves(state: tuple[int, int]) -> Iterator[tuple[int, int, tuple[int, int]]]:
        remainder, decimals = state
        if decimals < 0:
            yield _POINT, _POINT, (remainder, 0)
        if decimals == places:
            yield _ZERO, _ZERO, state
            return
        for digit in range(10):
            following = ((remainder * 10 + digit) % modulus, decimals + (decimals >= 0))
            yield _ZERO + digit, _ZERO + digit, following

    return dfa.explore(
        (0, -1), moves, lambda state: state[0] * 10 ** (places - max(0, state[1])) % modulus == 0
    )


def _sign(number: int) -> int:
    return (number > 0) - (number < 0)
