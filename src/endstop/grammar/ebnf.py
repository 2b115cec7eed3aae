"""Writing EBNF for engines that compile grammars themselves."""

import hashlib
import re
from collections.abc import Collection, Iterable
from itertools import count

from endstop.grammar import rules as r
from endstop.grammar.budget import CompileBudget

LITERAL = r'"(?:\\.|[^"\\\n\r])*+"|\[(?:\\.|[^\]\\\n\r])*+\]'
NAME = r"[A-Za-z_.-][A-Za-z0-9_.-]*+"
_PARTS = re.compile(rf"{LITERAL}|{NAME}|\{{[^}}]*\}}|\s+|.")
_INNER_ROOT = "endstop-inner-root"
_MAX_SPELLED_OUT = 128  # characters beyond ASCII that a class lists as strings: an alphabet
_SIGNS = {(0, 1): "?", (0, None): "*", (1, None): "+", (1, 1): ""}


def portable_ebnf(rules: r.Rules, budget: CompileBudget) -> str:
    """The rules in the notation that XGrammar reads from 0.1.27 on."""
    fresh_names = (f"part{number}" for number in count() if f"part{number}" not in rules)
    inner_root = next(fresh_names)  # older versions mistake a root inside a root for the end
    pending = list(rules.items())[::-1]
    is_recursive = False

    def written(each: r.Expression) -> str:
        nonlocal is_recursive
        budget.pause()
        match each:
            case r.Text(text):  # a NUL would cut a string short
                pieces = [
                    '"' + _escaped(piece, r"[^ !#-\[\]-~]") + '"' for piece in text.split("\0")
                ]
                return pieces[0] if len(pieces) == 1 else "(" + r" [\u0000] ".join(pieces) + ")"
            case r.Characters(ranges):
                return _character_class(ranges)
            case r.Tokens(ids):
                return _token_macro(sorted(ids), excluded=False)
            case r.Name(name):
                is_recursive |= name == "root"
                return inner_root if name == "root" else name
            case r.Series(parts):
                return f"({' '.join(map(written, parts))})"
            case r.Choice(parts):
                return f"({' | '.join(map(written, parts))})"
            case r.Repeat(body, low, high):
                if not isinstance(body, r.Name | r.Characters) and each.is_counted:
                    # Older versions copy the body for each count, again at each level of nesting.
                    pending.append((name := next(fresh_names), body))
                    body = r.Name(name)
                inner = f"({written(body)})" if isinstance(body, r.Repeat) else written(body)
                return inner + _SIGNS.get((low, high), f"{{{low},{high or ''}}}")
            case r.Macro(source, parts):
                return written(parts[0]) if source[0] == "[" else source

    lines = {}
    while pending:
        name, body = pending.pop()
        lines[name] = written(body)
    if is_recursive:
        lines |= {"root": inner_root, inner_root: lines["root"]}
    return "".join(f"{name} ::= {body}\n" for name, body in lines.items())


def _character_class(ranges: r.Ranges) -> str:
    """Beyond ASCII, a negated class is wrong up to 0.2.3, and any class before 0.1.30."""
    others = r.complement(ranges)
    if not ranges or not others or others[-1][1] < 0x80:
        return f"[^{_ranges(others)}]" if others else r"([^a] | [a])"
    beyond = [range(max(low, 0x80), high + 1) for low, high in ranges]
    if not 0 < sum(map(len, beyond)) <= _MAX_SPELLED_OUT:
        return f"[{_ranges(block for each in ranges for block in r.utf8_blocks(*each))}]"
    within = _ranges((low, min(high, 0x7F)) for low, high in ranges if low < 0x80)
    options = [f'"{_escaped(chr(code), ".")}"' for codes in beyond for code in codes]
    return f"({' | '.join([f'[{within}]', *options] if within else options)})"


def _ranges(ranges: Iterable[tuple[int, int]]) -> str:
    ends = [[_escaped(chr(code), "[^0-9A-Za-z]") for code in sorted(set(each))] for each in ranges]
    return "".join(map("-".join, ends))


def _escaped(text: str, unsafe: str) -> str:
    r"""Never as `\x`, which in XGrammar takes in the hex digits that follow it."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return re.sub(unsafe, escape, text)


def _token_macro(token_ids: Iterable[int], excluded: bool) -> str:
    return f"{'ExcludeToken' if excluded else 'Token'}({', '.join(map(str, token_ids))})"


def names_tokens(ebnf: str) -> bool:
    """Whether the grammar uses a macro such as `Token(5)`, and so is about more than text."""
    macro = r"(?<![\w.-])(Token|ExcludeToken|TokenTagDispatch)\("
    return "Token" in ebnf and bool(re.search(macro, re.sub(LITERAL, " ", ebnf)))


def has_unicode_ranges(ebnf: str) -> bool:
    """Whether a class takes much but not all beyond ASCII. XGrammar needs 0.1.30 to read that."""
    classes = (each for each in re.findall(LITERAL, ebnf) if each[0] == "[")
    return any(re.search(r"\\(?!u00[0-7])", each) for each in classes)


def has_repeats_over(ebnf: str, rounds: int) -> bool:
    bounds = re.findall(r"\{(\d+),(\d*)\}", re.sub(LITERAL, " ", ebnf))
    return any(int(high or low) > rounds for low, high in bounds)


def one_token_of(token_ids: Iterable[int], or_nothing: bool, exclude: bool = False) -> str:
    """A grammar for one of these tokens, or one of the others. Nothing lets the engine end."""
    listed = _last_token(token_ids, exclude)
    return f'root ::= "" | {listed}' if or_nothing else f"root ::= {listed}"


def with_endings(ebnf: str, ending_ids: Collection[int]) -> str:
    """Let a satisfied grammar take these ids, for an engine whose grammars know only its EOS."""
    return followed_by(ebnf, [_last_token(sorted(ending_ids), False)] if ending_ids else [])


def text_with_endings(ebnf: str, ending_ids: Collection[int]) -> str | None:
    """The same, for an engine that may lack or mistake the tokens that a user's grammar names."""
    return None if names_tokens(ebnf) else with_endings(ebnf, ending_ids)


def followed_by(ebnf: str, endings: Iterable[str]) -> str:
    """The grammar, and then one of these or nothing."""
    options = " | ".join(['""', *endings])
    # `portable_ebnf` puts root first, and never refers to it.
    return f"root ::= {_INNER_ROOT} ({options})\n{_INNER_ROOT}{ebnf.removeprefix('root')}"


def _last_token(token_ids: Iterable[int], excluded: bool) -> str:
    """A token that ends the request, so the text after it is never reached.

    XGrammar 0.2.0 and 0.2.3 share masks between rules that differ only in their token ids, even
    across grammars. That text tells the rules apart.
    """
    macro = _token_macro(token_ids, excluded)
    return f'{macro} ("" | "{hashlib.sha256(macro.encode()).hexdigest()[:12]}")'


def as_gbnf(ebnf: str, ending_ids: Iterable[int]) -> str:
    """The same in llama.cpp's notation. The grammar must not name tokens."""
    rule_names = {"root": _INNER_ROOT}
    parts = [
        rule_names.setdefault(part, f"r{len(rule_names)}") if re.match(NAME, part) else part
        for part in _PARTS.findall(ebnf)
    ]
    endings = "".join(f" | <[{token}]>" for token in sorted(ending_ids))
    return f'root ::= {_INNER_ROOT} (""{endings})\n' + "".join(parts)
