"""Rules for JSON strings. Patterns, formats and lengths apply to the decoded characters."""

import functools
import json
from collections.abc import Iterable

from endstop.grammar.json_schema import anchors, characters, dfa
from endstop.grammar.json_schema.alternatives import Case
from endstop.grammar.json_schema.anchors import Condition
from endstop.grammar.json_schema.departures import Departures
from endstop.grammar.json_schema.dfa import Dfa, TooLargeError
from endstop.grammar.json_schema.formats import FORMATS
from endstop.grammar.json_schema.patterns import (
    Character,
    Choice,
    Node,
    Repeat,
    Sequence,
    parse_pattern,
)
from endstop.grammar.json_schema.rule_writer import RuleWriter, Symbols, character_class, text
from endstop.grammar.json_schema.spelling import BACKSLASH, QUOTE, UNESCAPED, Spelling, code_units
from endstop.grammar.rules import LAST_CHARACTER, Ranges

# XGrammar tries the whole vocabulary on each state that reads letters, when it compiles. Past this
# many, their edges go through a shared rule, which moves that work to the steps.
_MAX_WIDE_STATES = 64
_LETTERS: Ranges = ((ord("a"), ord("z")),)
_BLOCK = 16  # characters that are counted as one
_LONG_TOKEN = 48  # characters


class Strings:
    def __init__(self, rules: RuleWriter, departures: Departures) -> None:
        self._rules, self._departures = rules, departures
        self._spelling = Spelling(rules)
        self._of_tree = functools.cache(dfa.of_tree)
        self._string = functools.cache(self._uncached_string)
        self._rest = rules.reserve()  # of any string, with its closing quote
        any_unit = rules.define(code_units(0, 0xFFFF))
        short = rules.define([(character_class(characters.of('"\\/bfnrt')),), (any_unit,)])
        spellings = [(character_class(UNESCAPED),), (BACKSLASH, short)]
        rules.fill(self._rest, [(QUOTE,), *((*each, self._rest) for each in spellings)])

    def rule(self, case: Case, more: Iterable[Condition] = ()) -> str:
        """The strings of this case. What can't be enforced with the rest is declared."""
        conditions = list(more)
        for source in case.values("pattern"):
            pattern = parse_pattern(source)
            conditions += anchors.conditions(pattern, "pattern") if source else ()
            if source and not pattern.is_anchored:
                self._departures.unanchored.add(source)
        formats = [FORMATS[name] for name in case.values("format") if name in FORMATS]
        conditions += (Condition("format", parse_pattern(each).tree) for each in formats)
        return self._string(tuple(conditions), *case.count_bounds("Length"))

    def constant(self, string: str) -> Symbols:
        """One string, in its shortest spelling."""
        spelled = json.dumps(string, ensure_ascii=False)
        return (text(spelled.encode(errors="backslashreplace").decode()),)  # for a lone surrogate

    def may_hold(self, conditions: Iterable[Condition]) -> bool:
        """Whether some string meets them all, as far as is known."""
        return bool(self._meeting(conditions, set()).edges)

    def _uncached_string(
        self, conditions: tuple[Condition, ...], least: int, most: int | None
    ) -> str:
        if most is not None and least > most:
            return self._rules.nothing
        if not conditions and (most is not None or least > 1):
            return self._counted(least, most)
        if not conditions:
            first = self._spelling.of(characters.ALL) if least else [()]
            return self._rules.define((QUOTE, *each, self._rest) for each in first)
        lengths = ["minLength"] * bool(least) + ["maxLength"] * (most is not None)
        unenforced = self._departures.unenforced
        unenforced.update(c.keyword for c in conditions if anchors.has_assertions(c.tree))
        try:
            self._of_tree(conditions[0].tree)
        except TooLargeError:
            if not conditions[0].negated:
                unenforced.update(lengths, (each.keyword for each in conditions[1:]))
                return self._rules.define([(QUOTE, self._as_written(conditions[0].tree), QUOTE)])
        automaton = self._meeting(conditions, unenforced)
        try:
            automaton = dfa.with_length(automaton, least, most)
        except TooLargeError:
            unenforced.update(lengths)
        return self._rules.define([(QUOTE, self._states(automaton))])

    def _meeting(self, conditions: Iterable[Condition], unenforced: set[str]) -> Dfa:
        automaton = Dfa([[(0, LAST_CHARACTER, 0)]], [True])
        for keyword, tree, negated in conditions:
            try:
                narrower = dfa.intersect(automaton, self._of_tree(tree), negated)
            except TooLargeError:
                unenforced.add(keyword)
                continue
            # A format is only a note in the standard, so a pattern that contradicts it wins.
            if keyword == "format" and automaton.edges and not narrower.edges:
                unenforced.add(keyword)
            elif not (negated and anchors.has_assertions(tree)):
                automaton = narrower
        return automaton

    def _states(self, automaton: Dfa) -> str:
        wide_states = sum(
            any(target != state and _is_wide(ranges) for target, ranges in targets.items())
            for state, targets in enumerate(map(automaton.targets, range(len(automaton.edges))))
        )

        def spell(ranges: Ranges, loops: bool) -> list[Symbols]:
            if wide_states > _MAX_WIDE_STATES and not loops and _is_wide(ranges):
                return [(self._character(ranges),)]
            return self._spelling.of(ranges)

        return self._rules.automaton(automaton, spell, end=(QUOTE,))

    def _character(self, ranges: Ranges) -> str:
        """XGrammar would inline a rule that refers to no other."""
        spellings = self._spelling.of(ranges)
        padding = (self._rules.empty,) if len(spellings) == 1 else ()
        return self._rules.define((*each, *padding) for each in spellings)

    def _as_written(self, node: Node) -> str:
        """A pattern whose automaton is too large, left for XGrammar's parser to follow."""
        match node:
            case Character(ranges):
                return self._character(ranges)
            case Sequence(items):
                return self._rules.define([tuple(map(self._as_written, items))])
            case Choice(items):
                return self._rules.either(map(self._as_written, items))
            case Repeat(item, least, None):
                return self._rules.repeat((self._as_written(item),), least, None)
            case Repeat(item, least, int(most)):
                return self._rules.define([self._in_blocks(self._as_written(item), least, most)])
        return self._rules.empty

    def _counted(self, least: int, most: int | None) -> str:
        """Any characters, with an escape counting as one.

        The first alternative says it all, but XGrammar would try every token on it at each step.
        It skips those that another alternative accepts, and has ready masks for a repeated class.
        So the others repeat runs with no escape: from the start, and from later places.
        """
        rules, one = self._rules, self._character(characters.ALL)
        plain = (character_class(UNESCAPED),)
        if most is None:
            alternatives = [(*self._in_blocks(one, least, least), self._rest)]
        else:
            alternatives = [(*self._in_blocks(one, least, most), QUOTE)]
        alternatives.append((rules.repeat(plain, least, most, end=(QUOTE,)),))
        room = least + _BLOCK if most is None else most - least - _LONG_TOKEN
        if room >= _BLOCK:
            blocks = rules.repeat((one,) * _BLOCK, 0, room // _BLOCK - 1)
            [escape] = self._spelling.escapes(characters.ALL)
            to_escape = rules.define([(), (self._up_to(one, _BLOCK - 1), *escape)])
            run = rules.repeat(plain, least, least + _LONG_TOKEN, end=(QUOTE,))
            alternatives.append((blocks, to_escape, run))
        return rules.define((QUOTE, *each) for each in alternatives)

    def _in_blocks(self, item: str, least: int, most: int) -> Symbols:
        """XGrammar's own long repeat of a rule takes seconds a step."""
        rules, block = self._rules, (item,) * _BLOCK
        blocks, rest = divmod(most - least, _BLOCK)
        optional = [
            (rules.repeat(block, 0, blocks - 1), self._up_to(item, _BLOCK - 1)),
            (rules.repeat(block, blocks, blocks), self._up_to(item, rest)),
        ]
        required = rules.repeat(block, least // _BLOCK, least // _BLOCK)
        return (required, *(item,) * (least % _BLOCK), rules.define(optional))

    def _up_to(self, item: str, most: int) -> str:
        name = self._rules.empty
        for _ in range(most):
            name = self._rules.define([(), (item, name)])
        return name


def _is_wide(ranges: Ranges) -> bool:
    return characters.size(characters.intersection(ranges, _LETTERS)) > 13
