"""What may stand before a constrained answer: whitespace, a message's header, or reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass

from endstop.contract.reasoning import MAX_LEADING_WHITESPACE, WHITESPACE, Piece
from endstop.grammar import rules as r

ANSWER = "endstop-answer"  # the rule that was the constraint's root
_ANYTHING = r.Repeat(r.Characters(((0, r.LAST_CHARACTER),)), 0, None)


@dataclass(frozen=True)
class Lead:
    """`header` and, if it is `padded`, any whitespace. In the answer's place may come `opener`."""

    header: tuple[Piece, ...] = ()
    padded: bool = False
    opener: tuple[Piece, ...] = ()  # whatever follows it is free
    before_opener: str = ""

    def before(self, rules: r.Rules) -> r.Rules:
        for each in (each for body in rules.values() for each in r.walk(body)):
            if isinstance(each, r.Name) and each.name == "root":
                each.name = ANSWER
        spaces = r.Repeat(r.Characters(_ranges(WHITESPACE)), 0, MAX_LEADING_WHITESPACE)
        root: r.Expression = self.answer(spaces if self.padded else r.Text(""))
        if self.opener:
            root = r.Choice([root, self.opening(_ANYTHING)])
        return {"root": root} | {ANSWER if name == "root" else name: b for name, b in rules.items()}

    def answer(self, padding: r.Expression) -> r.Expression:
        return r.Series([*_expressions(self.header), padding, r.Name(ANSWER)])

    def opening(self, then: r.Expression) -> r.Expression:
        layout = r.Choice([r.Text(""), r.Text(self.before_opener)])
        return r.Series([layout, *_expressions(self.opener), then])


def with_reasoning(after: r.Rules, closer: Sequence[Piece], opening: Lead | None) -> r.Rules:
    """One grammar of the whole output, from the padded one of what follows the reasoning."""
    rules = {"endstop-after": after["root"]} | {k: v for k, v in after.items() if k != "root"}
    texts = [piece for piece in closer if isinstance(piece, str)]
    if len(texts) == len(closer):
        rules |= _until("".join(texts), r.Name("endstop-after"))
    else:
        closing = [_ANYTHING, *_expressions(closer), r.Name("endstop-after")]
        rules["endstop-reasoning-0"] = r.Series(closing)
    root: r.Expression = r.Name("endstop-reasoning-0")
    if opening:
        root = r.Choice([opening.answer(r.Text("")), opening.opening(root)])
    return {"root": root} | rules


def _until(closer: str, then: r.Expression) -> r.Rules:
    """Rule i is for text that ends in the closer's first i characters."""

    def after(seen: str) -> r.Expression:
        while not closer.startswith(seen):
            seen = seen[1:]
        return then if seen == closer else r.Name(f"endstop-reasoning-{len(seen)}")

    rules: r.Rules = {}
    for count in range(len(closer)):
        leading = sorted({c for c in closer if after(closer[:count] + c) != after("")})
        others = r.Characters(r.complement(_ranges("".join(leading))))
        ways: list[r.Expression] = [
            r.Series([r.Text(c), after(closer[:count] + c)]) for c in leading
        ]
        rules[f"endstop-reasoning-{count}"] = r.Choice([*ways, r.Series([others, after("")])])
    return rules


def _expressions(pieces: Sequence[Piece]) -> list[r.Expression]:
    return [r.Tokens(frozenset([p])) if isinstance(p, int) else r.Text(p) for p in pieces]


def _ranges(characters: str) -> r.Ranges:
    return r.joined((ord(each), ord(each)) for each in characters)
