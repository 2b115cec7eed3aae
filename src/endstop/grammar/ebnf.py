"""Rewriting XGrammar's printed EBNF for engines that compile grammars themselves."""

import re
from collections.abc import Iterable

_LITERAL = r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]'
_PARTS = re.compile(rf"{_LITERAL}|[A-Za-z_][\w.-]*|\{{[^}}]*\}}|\(=|\s+|.", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_LETTER_CODES = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "e": 27}
_INNER_ROOT = "endstop-inner-root"


def names_tokens(ebnf: str) -> bool:
    """Whether the grammar uses a macro such as `Token(5)`, and so is about more than text."""
    return bool(re.search(r"\w\(", re.sub(_LITERAL, "", ebnf)))


def one_token_of(token_ids: Iterable[int], or_nothing: bool, exclude: bool = False) -> str:
    """A grammar for one of these tokens, or one of the others. Nothing lets the engine end."""
    listed = f"{'ExcludeToken' if exclude else 'Token'}({', '.join(map(str, token_ids))})"
    return f'root ::= "" | {listed}' if or_nothing else f"root ::= {listed}"


def with_endings(ebnf: str, ending_ids: Iterable[int]) -> str:
    """Let a satisfied grammar take these ids, for an engine whose grammars know only its EOS."""
    parts = [_INNER_ROOT if part == "root" else part for part in _PARTS.findall(ebnf)]
    endings = "".join(f" | Token({token})" for token in sorted(ending_ids))
    return f'root ::= {_INNER_ROOT} (""{endings})\n' + "".join(_without_lookaheads(parts))


def as_gbnf(ebnf: str, ending_ids: Iterable[int]) -> str:
    """The same in llama.cpp's notation. The grammar must not name tokens."""
    rule_names = {"root": _INNER_ROOT}
    parts = []
    for part in _without_lookaheads(_PARTS.findall(ebnf)):
        if part[0] in '"[':
            part = _ESCAPE.sub(_numeric_escape, part)
        elif part[0] == "{":
            part = part.replace(" ", "").replace("-1", "")
        elif part[0].isalpha() or part[0] == "_":
            part = rule_names.setdefault(part, f"r{len(rule_names)}")
        parts.append(part)
    endings = "".join(f" | <[{token}]>" for token in sorted(ending_ids))
    return f'root ::= {_INNER_ROOT} (""{endings})\n' + "".join(parts)


def _without_lookaheads(parts: list[str]) -> Iterable[str]:
    """A lookahead is a hint that runs to the end of its line. Any compiler works it out again."""
    skipping = False
    for part in parts:
        skipping = part == "(=" or (skipping and not (part.isspace() and "\n" in part))
        if not skipping:
            yield part


def _numeric_escape(match: re.Match[str]) -> str:
    escape = match[1]
    return match[0] if len(escape) > 1 else f"\\x{_LETTER_CODES.get(escape, ord(escape)):02x}"
