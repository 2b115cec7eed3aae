"""The XGrammars that engines pin: what they make of our EBNF, and Endstop on top of each."""

import json
import os
import random
import subprocess
import sys

import jsonschema
import pytest

from endstop import Request
from endstop.grammar.compiled import Compiler
from endstop.grammar.ebnf import has_unicode_ranges, one_token_of, with_endings
from endstop.prepare import prepare
from testbed.install import install
from tests.engines import older_xgrammar
from tests.grammar.random_grammars import TEXTS, random_grammar
from tests.support.families import TOOLS, USER, as_sampled, call, checkpoint_of
from tests.support.models import TOOL

SCHEMA = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": r"^[A-Z]{2}-\d+[^a]?$"},
        "tags": {"type": "array", "items": {"type": "string", "minLength": 2}},
        "é": {"enum": ["éa", None]},
    },
    "required": ["id"],
}
VALUES = [{"id": "AB-1["}, {"id": "AB-"}, {"id": "AB-12", "tags": ["ab", "界界界"], "é": "éa"}]
VALUES += [{"id": "AB-1", "tags": ["a"]}, {"id": "AB-1a"}]
EDGES = [
    1,
    0x20,
    0x5B,
    0x5E,
    0x7F,
    0x80,
    0xA0,
    0xE9,
    0x44F,
    0x7FF,
    0x800,
    0x1680,
    0x2003,
    0x2FFF,
    0x3000,
]
EDGES += [0x4DFF, 0x4E00, 0x9FA5, 0x9FA6, 0xFEFF, 0xFFFF, 0x10000, 0x1F9A9, 0x1FA00, 0x10FFFF]
CLASSES = [
    r"\s",
    r"\S",
    r"[\S]",
    r"\W",
    ".",
    "[^é]",
    "[^a]",
    "[一-龥]",
    "[é-🦩]",
    r"[\]\-^]",
    "[а-яё]",
]
CASES = [
    ("json_schema", json.dumps(SCHEMA), [json.dumps(each, ensure_ascii=False) for each in VALUES]),
    ("choice", json.dumps(["éa", "a\1b", '"\\', ""]), ["éa", "a\1b", '"\\', "", "a", "ab"]),
    ("grammar", 'root ::= "(" root ")" | "a"', ["a", "(a", "(a)", "((a)", "((a))"]),
    *[("regex", each, list(map(chr, EDGES))) for each in CLASSES],
    *[
        (
            "regex",
            f"{body}{bounds}c?",
            [unit * count for count in (0, 1, 15, 16, 17, 129, 130, 131)],
        )
        for body, unit in [("a", "a"), ("(ab?)", "ab"), ("(a|ab)", "a")]
        for bounds in ("{0}", "{16}", "{16,}", "{0,130}", "{0,129}", "{17,130}", "{130,}", "{131,}")
    ],
]


def call_case(name):
    """A family's grammar of strict calls, with turns that keep it and that break it."""
    checkpoint, strict = (
        checkpoint_of(name, has_ids=False),
        [{"function": TOOLS[0]["function"] | {"strict": True}}],
    )
    source = prepare(checkpoint, 1 << 20, Request([USER], tools=strict)).resolved.grammar
    turns = [{"tool_calls": [call(each)]} for each in ({"count": 1, "text": "é<"}, {"count": "x"})]
    texts = [
        as_sampled(name, {"role": "assistant", "content": "", "reasoning_content": "<"} | t)
        for t in turns
    ]
    return "grammar", source, [checkpoint.text_of(checkpoint.encode(text)[:-1]) for text in texts]


CASES += map(call_case, ("qwen3", "qwen3_5_think", "deepseekv3", "gptoss", "gemma4_v10"))
REQUESTS = [
    {"regex": r"(\w+\s?){1,200}", "seed": 0, "n": 2},
    {"regex": r"\s{4}\S{4}[\S]((((a{1,15}){1,15}){1,15}){1,15}){1,15}", "seed": 0, "n": 2},
    {"regex": "[a-c]{3}", "beam_width": 2, "n": 2},
    {"choice": ["yes", "no"], "seed": 0},
    {"grammar": f'root ::= "a" Token({TOOL}) Regex("[0-9]")', "seed": 0},
]
A_SCHEMA = {"json_schema": {"type": "array", "items": {"enum": [1]}, "maxItems": 1}, "seed": 0}
A_SCHEMA["logit_bias"] = dict.fromkeys(b" \n\r\t", -100)
A_MACRO = {"grammar": 'root ::= TagDispatch(("a", x))\nx ::= "b"', "seed": 0}
# Each is like the one before it, but for its ids.
TOKEN_RULES = {one_token_of([token], False): [token] for token in (1, 2)}
TOKEN_RULES |= {one_token_of(range(3, 256 - k), True, True): [0, 1, 2, *[255] * k] for k in (0, 1)}
TOKEN_RULES |= {with_endings('root ::= "a"?\n', [token]): [token, 97] for token in (1, 2)}


@pytest.fixture(scope="module")
def expected(byte_checkpoint):
    """Each case's EBNF, its texts, and those that it should match."""
    generator, compiler = random.Random(1), Compiler(byte_checkpoint)
    cases = CASES + [("grammar", random_grammar(generator)[0], TEXTS[:40]) for _ in range(30)]
    compiled = [(compiler.compile(setting, source), texts) for setting, source, texts in cases]
    return [
        (grammar.ebnf, texts, [t for t in texts if grammar.is_satisfied_by(t.encode(), 0)])
        for grammar, texts in compiled
        if grammar.travels
    ]


@pytest.fixture(scope="module", params=["0.1.27", "0.1.32", "0.2.0", "0.2.3"])
def found(request, expected, tiny_folder, tmp_path_factory):
    job = tmp_path_factory.mktemp("xgrammar") / "job.json"
    requests, grammars = [*REQUESTS, A_SCHEMA, A_MACRO], [each[:2] for each in expected]
    inputs = {"grammars": grammars, "requests": requests, "token rules": list(TOKEN_RULES)}
    job.write_text(json.dumps({"model": str(tiny_folder), **inputs}))
    home = install(f"xgrammar-{request.param}")
    path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, older_xgrammar.__file__, job]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    result = json.loads(done.stdout.splitlines()[-1])
    assert result["file"].startswith(str(home))
    return result | {"version": request.param}


def test_the_installed_xgrammar_reads_our_ebnf_as_we_do(expected):
    assert len(expected) > len(CASES) + 20
    for ebnf, texts, matched in expected:
        assert older_xgrammar.matched(ebnf, texts) == matched, ebnf


def test_an_older_xgrammar_reads_our_ebnf_as_we_do(expected, found):
    pairs = zip(expected, found["matched"], strict=True)
    misread = [ebnf for (ebnf, _, ours), theirs in pairs if ours != theirs]
    with_ranges = [ebnf for ebnf, _, _ in expected if has_unicode_ranges(ebnf)]
    assert set(misread) <= set(with_ranges)
    assert bool(misread) == (found["version"] == "0.1.27")


def test_our_token_rules_are_refused_or_keep_their_own_ids(found):
    is_old = found["version"].startswith("0.1.")
    assert found["first tokens"] == [None if is_old else ids for ids in TOKEN_RULES.values()]


def test_endstop_gives_the_same_tokens_on_an_older_xgrammar(found, tiny):
    *plain, [(tokens, is_complete)], macro = found["generated"]
    assert plain == [older_xgrammar.generated(tiny, settings) for settings in REQUESTS]
    assert not any(isinstance(each, str) for each in plain)
    jsonschema.validate(json.loads(bytes(tokens[:-1])), A_SCHEMA["json_schema"])
    assert is_complete
    if found["version"].startswith("0.1."):
        assert "XGrammar 0.1.33 or later" in macro
    else:
        assert macro == older_xgrammar.generated(tiny, A_MACRO)
