"""Reads XGrammar's EBNF into rules, with one meaning whichever XGrammar is installed."""

import re
from collections.abc import Iterator
from itertools import pairwise

from endstop.grammar import rules as r
from endstop.grammar.budget import MAX_NESTING, CompileBudget
from endstop.grammar.ebnf import LITERAL, NAME

_SYMBOL = re.compile(
    rf"(?:\s|#[^\r\n]*)*+({NAME}(?:\[[^\n]*?\])?\s*::=|{LITERAL}|{NAME}|\{{[^{{}}]*\}}|\d+|\(=|.|\Z)"
)
_NAME = re.compile(NAME)
_BOUNDS = re.compile(r"\{\s*(\d{1,15})\s*(?:(,)\s*(?:(\d{1,15})|-1)?\s*)?\}")
_REGEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|0[0-7]|c?.)", re.DOTALL)
_REGEX_PIECE = re.compile(rf"\[(?:\\.|[^\]\\])*+\]?|\(\?P<|{_REGEX_ESCAPE.pattern}", re.DOTALL)
_PYTHON_SPELLINGS = {r"\A": "^", r"\Z": "$", r"\z": "$", "(?P<": "(?<"}
_UNKNOWN_ESCAPE = re.compile(r"\\(?:0[0-7]|(?![abcdefknprstuvwxBDPSUW])[A-Za-z])")
_QUANTIFIERS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_LETTERS = dict(zip("0abtnvfre", "\0\a\b\t\n\v\f\r\x1b", strict=True))
_MACROS = ("Token", "ExcludeToken", "Regex", "TagDispatch", "TokenTagDispatch", "Substring")
_NOT_IN_JSON_STRINGS = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
# Up to 0.2.3, XGrammar's \s lacks most of Unicode's spaces, and its \S lacks "[".
_SPACES = r"\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_OLDER_SPACES = {
    r"[^[\f\n\r\t\v\u0020": r"[^\f\n\r\t\v\u0020",
    _SPACES: r"\u00a0",
    r"\u0020\u00a0": rf"\u0020{_SPACES}",
    r"\xA1-\U0010FFFF": r"\xA1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e"
    r"\u2060-\u2fff\u3001-\ufefe\uff00-\U0010FFFF",
}


def read_ebnf(source: str, budget: CompileBudget, by_hand: bool) -> r.Rules:
    """The rules that root can reach. In EBNF written by hand, `\\x` takes any number of digits."""
    rules = _Reader(source, budget, hex_digits="+" if by_hand else "{1,2}").rules()
    reached, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in reached:
            if name not in rules:
                raise ValueError(f'the rule "{name}" is not defined.')
            reached[name] = rules[name]
            pending += [each.name for each in r.walk(rules[name]) if isinstance(each, r.Name)]
            budget.pause()
    return reached


def read_regex(regex: str, budget: CompileBudget, flags: str = "s") -> r.Expression:
    """Flags: `i` ignores ASCII case, `s` lets `.` match a newline, `j` is for a JSON string."""
    from xgrammar.testing import _regex_to_ebnf  # `Grammar.from_regex` unrolls repeats before 0.2

    if "\0" in regex:
        raise ValueError(r"it has a NUL character. Write that as \x00.")
    flags += "i" * regex.startswith("(?i)")
    source = _regex_to_ebnf(_REGEX_PIECE.sub(_as_xgrammar_reads_it, regex.removeprefix("(?i)")))
    for older, newer in _OLDER_SPACES.items():
        source = source.replace(older, newer)
    if "s" not in flags:
        source = source.replace(r"[\u0000-\U0010FFFF]", r"[^\n]")
    return _Reader(source, budget, "{1,2}", flags).rules()["root"]


def _as_xgrammar_reads_it(piece: re.Match[str]) -> str:
    """Left alone, it takes an unknown escape for its letter, and all the hex digits after `\\x`."""

    def respelled(escape: re.Match[str]) -> str:
        if _UNKNOWN_ESCAPE.fullmatch(escape[0]):
            raise ValueError(rf"{escape[0]} is no known escape. Write a character as \xHH.")
        return escape[0].replace(r"\x", r"\u00") if escape[0][2:] else escape[0]

    return _PYTHON_SPELLINGS.get(piece[0]) or _REGEX_ESCAPE.sub(respelled, piece[0])


class _Reader:
    def __init__(self, source: str, budget: CompileBudget, hex_digits: str, flags: str = ""):
        self._source, self._budget, self._flags = source, budget, flags
        digit = "[0-9a-fA-F]"
        self._escape = re.compile(rf"\\(x{digit}{hex_digits}|u{digit}{{4}}|U{digit}{{8}}|.)")
        self._character = re.compile(f"{self._escape.pattern}|.")
        for _ in _SYMBOL.finditer(source):  # first, so that too many are refused quickly
            budget.count_symbol()
        self._matches = _SYMBOL.finditer(source)
        self._match = next(self._matches)

    @property
    def _next(self) -> str:
        return self._match[1]

    def _take(self, expected: str | None = None) -> str:
        symbol = self._next
        if not symbol or expected not in (None, symbol):
            raise self._error(f"expected {expected or 'more'}")
        self._budget.pause()
        self._match = next(self._matches)
        return symbol

    def _error(self, problem: str) -> ValueError:
        line = self._source.count("\n", 0, self._match.start(1)) + 1
        return ValueError(f"{problem}, before {self._next[:40] or 'the end'} in line {line}.")

    def rules(self) -> r.Rules:
        rules: r.Rules = {}
        while self._next:
            if not self._next.endswith("::="):
                raise self._error("expected a rule, as name ::= ...")
            name, _, attributes = self._take().removesuffix("::=").strip().partition("[")
            if name in rules:
                raise self._error(f'the rule "{name}" is defined twice')
            body = self._choice(0)
            rules[name] = r.Macro(f"[{attributes}", [body]) if attributes else body
            if self._next == "(=":  # a lookahead is only a hint to XGrammar's compiler
                self._take()
                self._choice(1)
                self._take(")")
        return rules

    def _choice(self, depth: int) -> r.Expression:
        if depth > MAX_NESTING:
            raise ValueError(f"its groups are nested more than {MAX_NESTING} deep. Flatten it.")
        options: list[r.Expression] = []
        while not options or (self._next == "|" and self._take()):
            parts: list[r.Expression] = []
            while self._next not in ("", "|", ")", "(=") and not self._next.endswith("::="):
                part = self._quantified(self._element(depth))
                if parts and isinstance(part, r.Text) and isinstance(parts[-1], r.Text):
                    parts[-1].text += part.text
                else:
                    parts.append(part)
            if not (parts or depth or self._flags):
                raise self._error('expected something to match, or ""')
            options.append(r.Series(parts) if len(parts) > 1 else (parts or [r.Text("")])[0])
        return r.Choice(options) if len(options) > 1 else options[0]

    def _element(self, depth: int) -> r.Expression:
        symbol = self._next
        if not (symbol == "(" or _NAME.fullmatch(symbol) or (symbol[0] in '"[' and symbol[1:])):
            raise self._error("expected a name, a literal or a group")
        self._take()
        if symbol == "(":
            inner = self._choice(depth + 1)
            self._take(")")
            return inner
        if symbol[0] == "[":
            negated = symbol[1] == "^"
            return self._characters(r.joined(self._ranges(symbol[1 + negated : -1])), negated)
        if symbol[0] == '"':
            text = self._unescaped(symbol[1:-1])
            if text and ("i" in self._flags or "j" in self._flags):  # one character, from a regex
                return self._characters(((ord(text), ord(text)),), negated=False)
            return r.Text(text)
        return self._macro(symbol) if symbol in _MACROS and self._next == "(" else r.Name(symbol)

    def _quantified(self, body: r.Expression) -> r.Expression:
        if self._next in _QUANTIFIERS:
            return r.Repeat(body, *_QUANTIFIERS[self._take()])
        if bounds := _BOUNDS.fullmatch(self._next):
            low = int(bounds[1])
            high = int(bounds[3]) if bounds[3] else None if bounds[2] else low
            if high is not None and high < low:
                raise self._error("a lower bound is above its upper bound")
            self._take()
            return r.Text("") if high == 0 else r.Repeat(body, low, high)
        return body

    def _ranges(self, body: str) -> Iterator[tuple[int, int]]:
        items = [match[0] for match in self._character.finditer(body)][::-1]
        while items:
            self._budget.count_symbol()
            low = high = ord(self._unescaped(items.pop()))
            if len(items) > 1 and items[-1] == "-":
                items.pop()
                high = ord(self._unescaped(items.pop()))
            if high < low:
                raise self._error("a range of characters runs backwards")
            yield low, high

    def _characters(self, ranges: r.Ranges, negated: bool) -> r.Characters:
        if "i" in self._flags:
            codes = [code for low, high in ranges for code in range(low, min(high + 1, 0x80))]
            ranges = r.joined([*ranges, *((c ^ 32, c ^ 32) for c in codes if chr(c).isalpha())])
        if negated:
            ranges = r.complement(ranges)
        if "j" in self._flags:
            ranges = r.complement(r.joined(r.complement(ranges) + _NOT_IN_JSON_STRINGS))
        return r.Characters(ranges)

    def _unescaped(self, text: str) -> str:
        def character(match: re.Match[str]) -> str:
            escape = match[1]
            if len(escape) > 1:
                return chr(min(int(escape[1:], 16), r.LAST_CHARACTER))
            if escape.isalnum() and escape not in _LETTERS:
                raise self._error(f"EBNF has no escape \\{escape}")
            return _LETTERS.get(escape, escape)

        return self._escape.sub(character, text) if "\\" in text else text

    def _macro(self, name: str) -> r.Expression:
        symbols = [self._take("(")]
        depth = 1
        while depth:
            symbols.append(self._take())
            depth += (symbols[-1] == "(") - (symbols[-1] == ")")
        arguments = [symbol for symbol in symbols[1:-1] if symbol != ","]
        if name == "Token":
            if not (arguments and all(map(str.isdecimal, arguments))):
                raise self._error("Token takes token ids")
            return r.Tokens(frozenset(map(int, arguments)))
        if name == "Regex":
            options = dict(zip(arguments[1::3], arguments[3::3], strict=False))
            if not arguments or arguments[0][0] != '"' or options.keys() - {"flags", "json_string"}:
                raise self._error("Regex takes a string, and then flags or json_string")
            regex = self._unescaped(arguments[0][1:-1])
            flags = options.get("flags", "s") + "j" * (options.get("json_string") == "true")
            return read_regex(regex, self._budget, flags)
        pairs = pairwise(symbols)
        names = [each for each, after in pairs if _NAME.fullmatch(each) and after != "="]
        rules: list[r.Expression] = [r.Name(n) for n in names if n not in ("true", "false")]
        return r.Macro(name + " ".join(symbols), rules)
