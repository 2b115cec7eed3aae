"""The automaton, against brute force and against XGrammar's matcher."""

import json
import random
import re

import numpy as np
import pytest
import xgrammar

from endstop import SettingError
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar import automaton
from endstop.grammar.compiled import Compiler
from endstop.grammar.ebnf import names_tokens
from tests.grammar.random_grammars import TEXTS, random_grammar

WORDS = ["ab", "abc", "ca", "aab", " a", "a b", '",', '":"', '"}', "  ", "é", "界a", "\\n", "12"]
SPELLINGS = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
SPELLINGS += [b"\xe7\x95", b"\x8c ", b"", b"\xff"]
SPECIAL = len(SPELLINGS) - 1
COMPILER = Compiler(Vocabulary(SPELLINGS, [SPECIAL], []))
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "minLength": 2, "maxLength": 5},
        "b": {"type": "array", "items": {"type": "number"}, "maxItems": 3},
        "c": {"type": "string", "pattern": r"^[^b]\S.{1,3}$"},
        "d": {},
    },
    "required": ["c"],
}


def matches(setting, source, text):
    return COMPILER.compile(setting, source).is_satisfied_by(text.encode(), 0)


def test_random_grammars_match_what_brute_force_finds():
    generator, matched = random.Random(0), 0
    for _ in range(50):
        ebnf, texts = random_grammar(generator)
        grammar = COMPILER.compile("grammar", ebnf)
        for each in grammar, COMPILER.compile("grammar", grammar.ebnf):
            assert {text for text in TEXTS if each.is_satisfied_by(text.encode(), 0)} == texts, ebnf
        matched += len(texts)
    assert matched > 800


@pytest.mark.parametrize("forgetful", [False, True])
@pytest.mark.parametrize(
    ("setting", "source"),
    [
        ("regex", r"(\w+\s?){1,4}\."),
        ("regex", r"[^a-c\D]\S{2,}[é-界]+(.|\n){0,3}[\W]"),
        ("regex", r"(ab|a|abc|)(c{3,5}|[\u0100-\U00010400]){2}"),
        ("grammar", 'root ::= root "a" x | x # left\nx ::= [^ab] | "(" root ")" | "\\x754c"'),
        ("grammar", f'root ::= ("a" | Token({SPECIAL}, 256) "b" | Token(257) "c")*'),
        ("grammar", 'root ::= ("a" | "c" ExcludeToken(97, 257))*'),
        (
            "grammar",
            'root ::= Regex("a.[^b]", flags="i") Regex("(?i)[a-c]x+") Regex(".", flags="s")',
        ),
        ("grammar", 'root ::= TagDispatch(("ab", x), loop_after_dispatch=true)\nx ::= [0-9] "c"'),
        ("json_schema", json.dumps(SCHEMA)),
    ],
)
def test_masks_are_those_of_xgrammar(setting, source, forgetful, monkeypatch):
    """So seeds give what they gave under XGrammar's matcher, also when the cache overflows."""
    if forgetful:
        monkeypatch.setattr(automaton, "_MAX_BYTES", 0)
    grammar, generator = COMPILER.compile(setting, source), random.Random(0)
    if setting == "regex":
        parsed = xgrammar.Grammar.from_regex(source)
    else:
        parsed = xgrammar.Grammar.from_ebnf(grammar._schema.ebnf if grammar._schema else source)
    tokens = xgrammar.TokenizerInfo(SPELLINGS, stop_token_ids=[])
    compiled = xgrammar.GrammarCompiler(tokens, max_threads=1).compile_grammar(parsed)
    words = np.empty((1, -(-len(SPELLINGS) // 32)), np.int32)
    for _ in range(3 if forgetful else 10):
        ours, theirs, path = grammar.matcher(), xgrammar.GrammarMatcher(compiled), []
        for _ in range(30):
            theirs.fill_next_token_bitmask(words)
            allowed, expected = (
                np.flatnonzero(
                    np.unpackbits(bits, count=len(SPELLINGS), bitorder="little")
                ).tolist()
                for bits in (ours.mask(), words.view(np.uint8))
            )
            assert (allowed, ours.is_completed()) == (expected, theirs.is_completed()), path
            if not allowed:
                break
            telling = [token for token in allowed if token > 255 or chr(token) in 'abc"{}[],:()']
            path.append(generator.choice(generator.choice([allowed, telling or allowed])))
            assert ours.accept_token(path[-1])
            assert theirs.accept_token(path[-1])


@pytest.mark.parametrize("rounds", [1, 199, 200, 201])
def test_an_ambiguous_repeat_is_counted_exactly(rounds):
    assert matches("regex", r"(\w+\s?){1,200}", "word " * rounds) == (rounds <= 200)
    assert matches("regex", r"(\w+\s?){200}", "w" * rounds) == (rounds >= 200)


@pytest.mark.parametrize(
    ("setting", "source", "text"),
    [
        ("regex", r"\u00e9a[\u00e9b]\x00c", "éaé\0c"),
        ("choice", json.dumps(["éa\0🦩", '"\\']), "éa\0🦩"),
        ("json_schema", json.dumps({"enum": ["éa"]}, ensure_ascii=False), '"éa"'),
        ("grammar", r'root ::= [\^\]\-]+ "Token(1)" my-Token' + '\nmy-Token ::= ""', "^]-Token(1)"),
    ],
)
def test_what_is_sent_means_the_same_and_names_no_token(setting, source, text):
    grammar = COMPILER.compile(setting, source)
    assert grammar.is_satisfied_by(text.encode(), 0)
    assert not names_tokens(grammar.ebnf)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([b"a"], stop_token_ids=[]))
    theirs = xgrammar.GrammarMatcher(compiler.compile_grammar(grammar.ebnf))
    assert theirs.accept_string(text.encode())
    assert theirs.is_completed()


def test_a_pattern_travels_and_only_token_macros_name_tokens():
    grammar = COMPILER.compile("json_schema", json.dumps(SCHEMA))
    assert grammar.travels
    assert not names_tokens(grammar.ebnf)
    assert not re.search(r"\w\(|-1}", grammar.ebnf)
    assert names_tokens(COMPILER.compile("grammar", 'root ::= "a" ExcludeToken(3)').ebnf)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('x ::= "a"', '"root" is not defined'),
        ('root ::= "a"\nroot ::= "b"', "defined twice"),
        ('root ::= "a"\nx ::= ("b"', r"expected \), before the end in line 2"),
        ('root ::= "a', "expected a name, a literal or a group"),
        ("root ::= [b-a]", "runs backwards"),
        (r"root ::= [\d]", r"no escape \\d"),
        ('root ::= "a"{3,2}', "lower bound"),
        ("root ::= Token(99999)", "token id 99999 is not in the vocabulary"),
        ("root ::= Token()", "takes token ids"),
        ("root ::=", "expected something to match"),
        ('"a"', "expected a rule"),
    ],
)
def test_bad_ebnf_names_its_fault(source, cause):
    with pytest.raises(SettingError, match=cause):
        COMPILER.compile("grammar", source)


@pytest.mark.parametrize(
    "regex",
    [r"\A\d{2}\Z", r"\Aa\Z|\AZ\Z", r"\\A", "(?i)a[b-z]", r"(?P<x>\d)+", r"[(?P<]+", r"[\x41]\x5a1"],
)
def test_a_regex_as_python_users_write_it_matches_what_python_does(regex):
    texts = ["12", "A12Z", "a", "Z", "AaZ", "\\A", "aZ", "Ab", "P<", "AZ1", ""]
    expected = [text for text in texts if re.fullmatch(regex, text)]
    assert expected
    assert [text for text in texts if matches("regex", regex, text)] == expected


@pytest.mark.parametrize("regex", [r"\Qa\E", r"a\h", r"[\A]", r"\012", r"\R"])
def test_an_unknown_escape_is_not_taken_for_its_letter(regex):
    with pytest.raises(SettingError, match="is no known escape"):
        COMPILER.compile("regex", regex)
