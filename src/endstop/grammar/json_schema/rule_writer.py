"""A growing set of EBNF rules, written in the notation that every XGrammar reads."""

from collections.abc import Callable, Iterable

from endstop.grammar.json_schema import characters
from endstop.grammar.json_schema.cpu_budget import check_budget
from endstop.grammar.json_schema.dfa import Dfa
from endstop.grammar.rules import Ranges, complement, joined

MAX_JSON_WHITESPACE = 32  # characters in a row: enough to indent, too few to loop on
# No text is this long, and XGrammar counts repeats in 32 bits.
_MAX_REPEATS = 1 << 30

Symbols = tuple[str, ...]  # each is a literal, a class, a rule's name, or a name with {least,most}


class RuleWriter:
    """A rule with no alternatives matches nothing, and all that needs it is dropped at the end."""

    def __init__(self) -> None:
        self._bodies: dict[str, tuple[Symbols, ...]] = {}
        self._names: dict[tuple[Symbols, ...], str] = {}
        self.nothing = self.define([])
        self.empty = self.define([()])
        blank = self.define([(character_class(characters.of(" \n\r\t")),)])
        self.space = self.define([(f"{blank}{{0,{MAX_JSON_WHITESPACE}}}",)])
        self.comma: Symbols = (self.space, text(","), self.space)
        self.colon: Symbols = (self.space, text(":"), self.space)

    def reserve(self) -> str:
        """A name to be filled later, for a rule that may refer to itself."""
        check_budget()
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ()
        return name

    def fill(self, name: str, alternatives: Iterable[Symbols]) -> None:
        self._bodies[name] = tuple(alternatives)

    def define(self, alternatives: Iterable[Symbols]) -> str:
        body = tuple(dict.fromkeys(alternatives))
        if body not in self._names:
            self._names[body] = self.reserve()
            self.fill(self._names[body], body)
        return self._names[body]

    def either(self, names: Iterable[str]) -> str:
        distinct = list(dict.fromkeys(names))
        return distinct[0] if len(distinct) == 1 else self.define((name,) for name in distinct)

    def repeat(self, symbols: Symbols, least: int, most: int | None, end: Symbols = ()) -> str:
        if least > (_MAX_REPEATS if most is None else min(most, _MAX_REPEATS)):
            return self.nothing
        if most == 0:
            return self.define([end])
        bounds = f"{least},{'' if most is None or most > _MAX_REPEATS else most}"
        return self.define([(f"{self.define([symbols])}{{{bounds}}}", *end)])

    def bracketed(self, opening: str, content: str, closing: str, or_empty: bool) -> list[Symbols]:
        start, end = (text(opening), self.space), text(closing)
        return [(*start, content, self.space, end), *([(*start, end)] if or_empty else [])]

    def automaton(
        self, automaton: Dfa, spell: Callable[[Ranges, bool], list[Symbols]], end: Symbols
    ) -> str:
        """A rule for each state. `spell` is told whether the edge loops."""
        names = [self.reserve() for _ in automaton.edges]
        for state, name in enumerate(names):
            check_budget()
            alternatives = [
                (*spelling, names[target])
                for target, ranges in automaton.targets(state).items()
                for spelling in spell(ranges, target == state)
            ]
            self.fill(name, [end, *alternatives] if automaton.accepting[state] else alternatives)
        return names[0] if names else self.nothing

    def ebnf(self, root: str) -> str | None:
        """None if `root` matches nothing."""
        alive = self.alive()
        if root not in alive:
            return None
        lines, pending, seen = [f"root ::= {root}"], [root], {root}
        for name in pending:
            alternatives = []
            for symbols in self._bodies[name]:
                check_budget()
                if _needs(symbols) <= alive:
                    kept = [s for s in symbols if s[0] != "r" or _rule_of(s) in alive]
                    alternatives.append(" ".join(kept) or '""')
                    found = dict.fromkeys(_rule_of(s) for s in kept if s[0] == "r")
                    pending += (each for each in found if each not in seen)
                    seen.update(found)
            lines.append(f"{name} ::= {' | '.join(alternatives)}")
        return "\n".join(lines) + "\n"

    def alive(self) -> set[str]:
        """The rules that match some finite text."""
        waiting: dict[str, list[tuple[str, set[str]]]] = {}
        pending = []
        for name, body in self._bodies.items():
            for symbols in body:
                check_budget()
                needs = _needs(symbols)
                pending += [] if needs else [name]
                for need in needs:
                    waiting.setdefault(need, []).append((name, needs))
        alive = set()
        while pending:
            check_budget()
            alive.add(found := pending.pop())
            for name, needs in waiting.pop(found, ()):
                needs.remove(found)
                pending += [] if needs else [name]
        return alive


def text(literal: str) -> str:
    plain = (c if " " <= c <= "~" and c not in '"\\' else _escaped(ord(c)) for c in literal)
    return f'"{"".join(plain)}"'


def character_class(ranges: Ranges) -> str:
    """A class with all of Unicode past ASCII is written negated, which XGrammar runs faster."""
    left_out = complement(joined((*ranges, (0xD800, 0xDFFF))))
    negated = bool(left_out) and left_out[-1][1] < 0x80
    listed = (
        _escaped(low) if low == high else f"{_escaped(low)}-{_escaped(high)}"
        for low, high in (left_out if negated else ranges)
    )
    return f"[{'^' * negated}{''.join(listed)}]"


def _escaped(code: int) -> str:
    """Never `\\x`, which XGrammar reads on through any hex digits that follow."""
    if chr(code).isalnum() and code < 0x80:
        return chr(code)
    return rf"\u{code:04x}" if code <= 0xFFFF else rf"\U{code:08x}"


def _rule_of(symbol: str) -> str:
    return symbol.partition("{")[0]


def _needs(symbols: Symbols) -> set[str]:
    return {_rule_of(symbol) for symbol in symbols if symbol[0] == "r" and "{0," not in symbol}
