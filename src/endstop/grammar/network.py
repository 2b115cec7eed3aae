"""Rules as a network of numbered nodes over bytes, which is what the parser steps through."""

from collections import defaultdict

from msgspec import Struct

from endstop.grammar import rules as r
from endstop.grammar.budget import CompileBudget

END = 0  # the node at which every rule returns to its caller


class _Node(Struct, gc=False):
    """Nodes hold numbers and tuples, so a full garbage collection has nothing here to walk."""


class Fork(_Node):
    ways: tuple[int, ...]


class Byte(_Node):
    allowed: int  # a bit for each value
    then: int


class Words(_Node):
    """One of some literals. They are sorted, so those that share a prefix are one parse."""

    words: tuple[bytes, ...]
    then: int


class Token(_Node):
    ids: frozenset[int]
    then: int


class Call(_Node):
    """From `low` to `high` matches of the rule that starts at `rule`. It is never unrolled."""

    rule: int
    low: int
    high: int | None
    then: int


Node = Fork | Byte | Words | Token | Call


class Network:
    """Its size is linear in the grammar's text, whatever the repeats count up to."""

    def __init__(self, rules: r.Rules, budget: CompileBudget) -> None:
        self.nodes: list[Node] = [Fork(())]
        self._budget = budget
        self._starts = {name: self._add(Fork(())) for name in rules}
        self._tails: dict[tuple[int, int], int] = {}
        for name, body in rules.items():
            self.nodes[self._starts[name]] = Fork((self._build(body, END),))
        self.root = self._starts["root"]
        self.may_be_empty = self._nodes_that_reach_the_end_for_free()

    def _add(self, node: Node) -> int:
        self._budget.pause()
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _build(self, each: r.Expression, then: int) -> int:
        """The node that matches the expression and goes on to `then`."""
        match each:
            case r.Text() | r.Choice():
                options = each.parts if isinstance(each, r.Choice) else [each]
                words = {_utf8(option.text) for option in options if isinstance(option, r.Text)}
                ways = [self._build(o, then) for o in options if not isinstance(o, r.Text)]
                ways += [then] if b"" in words else []
                if rest := tuple(sorted(words - {b""})):
                    ways.append(self._add(Words(rest, then)))
                return self._any_of(ways)
            case r.Characters(ranges):
                return self._characters(ranges, then)
            case r.Tokens(ids):
                return self._add(Token(ids, then))
            case r.Name(name):
                return self._add(Call(self._starts[name], 1, 1, then))
            case r.Series(parts):
                for part in reversed(parts):
                    then = self._build(part, then)
                return then
            case r.Repeat(body, low, high) if each.is_counted:
                rule = self._add(Fork((self._build(body, END),)))
                return self._add(Call(rule, low, high, then))
            case r.Repeat(body, low, high):
                again = Fork((then,))
                start = self._build(body, then if high else self._add(again))
                again.ways += (start,)
                return start if low else self._any_of([start, then])
            case r.Macro():
                raise NotImplementedError("only XGrammar runs its macros")

    def _any_of(self, ways: list[int]) -> int:
        return ways[0] if len(ways) == 1 else self._add(Fork(tuple(ways)))

    def _characters(self, ranges: r.Ranges, then: int) -> int:
        first_bytes: dict[int, int] = defaultdict(int)  # by the node that follows them
        for low, high in (block for each in ranges for block in r.utf8_blocks(*each)):
            self._budget.count_symbol()
            bounds = zip(_utf8(chr(low)), _utf8(chr(high)), strict=True)
            first, *rest = [(2 << highest) - (1 << lowest) for lowest, highest in bounds]
            node = then
            for allowed in reversed(rest):
                if (allowed, node) not in self._tails:
                    self._tails[allowed, node] = self._add(Byte(allowed, node))
                node = self._tails[allowed, node]
            first_bytes[node] |= first
        return self._any_of([self._add(Byte(each, node)) for node, each in first_bytes.items()])

    def _nodes_that_reach_the_end_for_free(self) -> set[int]:
        needs: dict[int, list[tuple[int, int]]] = defaultdict(list)  # who waits, and for what else
        for number, node in enumerate(self.nodes):
            self._budget.pause()
            if isinstance(node, Fork):
                for way in node.ways:
                    needs[way].append((number, END))
            elif isinstance(node, Call):
                needs[node.then].append((number, node.rule if node.low else END))
                needs[node.rule].append((number, node.then))
        found, pending = {END}, [END]
        while pending:
            for number, other in needs[pending.pop()]:
                if other in found and number not in found:
                    found.add(number)
                    pending.append(number)
        return found


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
