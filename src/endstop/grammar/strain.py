"""Finds the grammars that would stall an engine's own parser, and so are not given to one.

XGrammar and llama.cpp keep a parse for each way to cut the text so far into a repeat's rounds.
In `(\\w+\\s?){1,200}` a round may end after any letter, and one mask soon takes seconds.
"""

from typing import NamedTuple

from endstop.grammar import rules as r
from endstop.grammar.budget import MAX_WIDE_CLASSES, CompileBudget

_WIDE = 10  # ASCII characters: as many as the digits, and more than spaces or punctuation
_FEW_ROUNDS = 3
_UNROLLED_ROUNDS = 16  # about how many rounds of a long repeat cost XGrammar a mask to compile
_PASSES = 3  # over the rules, callees first. More would matter only to long cycles.


class _Edges(NamedTuple):
    """How an expression starts and ends. Sets of ASCII characters are bits."""

    may_be_empty: bool = False
    first: int = 0
    beyond_end: int = 0  # what may lengthen a text that already matches


def strains_engines(rules: r.Rules, budget: CompileBudget) -> bool:
    """An estimate: whether a repeat is ambiguous, or there is too much to compile."""
    survey = _Survey(budget)
    for _ in range(min(_PASSES, len(rules) + 1)):
        survey.wide_classes = 0
        for name, body in reversed(rules.items()):
            survey.of_rules[name] = survey.rule(name, body)
    return survey.is_ambiguous or survey.wide_classes > MAX_WIDE_CLASSES


class _Survey:
    def __init__(self, budget: CompileBudget) -> None:
        self.of_rules: dict[str, _Edges] = {}
        self.is_ambiguous = False
        self.wide_classes = 0
        self._budget = budget

    def rule(self, name: str, body: r.Expression) -> _Edges:
        """An option that starts or ends with the rule's own name is a loop."""
        edges, itself = self._edges(body), r.Name(name)
        for option in body.parts if isinstance(body, r.Choice) else ():
            if isinstance(option, r.Series) and itself in (option.parts[0], option.parts[-1]):
                rest = option.parts[:-1] if option.parts[-1] == itself else option.parts[1:]
                loop = self._edges(r.Repeat(r.Series(rest), 0, None))
                edges = edges._replace(beyond_end=edges.beyond_end | loop.beyond_end)
        return edges

    def _edges(self, each: r.Expression) -> _Edges:
        self._budget.pause()
        match each:
            case r.Text(text):
                return _Edges(not text, _ascii(ord(text[0]), ord(text[0])) if text else 0)
            case r.Characters(ranges):
                first = sum(_ascii(low, high) for low, high in ranges)
                self.wide_classes += first.bit_count() >= 26
                return _Edges(False, first)
            case r.Tokens():
                return _Edges()
            case r.Name(name):
                return self.of_rules.get(name, _Edges())
            case r.Series(parts):
                empty, first, beyond = True, 0, 0
                for part in map(self._edges, parts):
                    still_open = beyond if part.may_be_empty or beyond & part.first else 0
                    beyond = still_open | part.beyond_end | part.first * part.may_be_empty
                    first, empty = first | part.first * empty, empty and part.may_be_empty
                return _Edges(empty, first, beyond)
            case r.Choice(parts) | r.Macro(_, parts):
                empty, first, beyond = False, 0, 0
                for part in map(self._edges, parts):
                    empty, first = empty or part.may_be_empty, first | part.first
                    beyond |= part.beyond_end
                return _Edges(empty, first, beyond)
            case r.Repeat(body, low, high):
                edges = self._edges(body)
                if high is None or high > _FEW_ROUNDS:
                    self.is_ambiguous |= (edges.beyond_end & edges.first).bit_count() >= _WIDE
                    self.is_ambiguous |= edges.may_be_empty and each.is_counted
                if edges.first.bit_count() >= 26:
                    self.wide_classes += min(high or low, _UNROLLED_ROUNDS)
                beyond = edges.beyond_end | edges.first * (high not in (low, 1))
                return _Edges(edges.may_be_empty or not low, edges.first, beyond)


def _ascii(low: int, high: int) -> int:
    return (2 << min(high, 127)) - (1 << low) if low < 128 else 0
