import asyncio
import gc
import json
import re
import threading

import jsonschema
import pytest

from endstop import (
    LLM,
    ApproximateWarning,
    AsyncLLM,
    GenerationError,
    Request,
    SamplingError,
    SamplingParams,
    SettingError,
)
from endstop.grammar.cache import GrammarCache
from endstop.grammar.compiled import Compiler
from tests.support.models import EOS, TOOL

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "maxLength": 4}, "b": {"enum": [1, None]}},
    "required": ["a", "b"],
}
SEMICOLON = ord(";")


def one(llm, **settings):
    return llm.generate("x", seed=0, return_exceptions=True, **settings)[0]


@pytest.mark.parametrize(
    ("constraint", "is_valid"),
    [
        ({"regex": "[é界]{2}-[0-9]"}, re.compile("[é界]{2}-[0-9]").fullmatch),
        ({"choice": ['a"b', "c\\\n", "🦩", ""]}, ['a"b', "c\\\n", "🦩", ""].__contains__),
        ({"grammar": 'root ::= "(" [ab] ")"'}, ["(a)", "(b)"].__contains__),
        ({"json_schema": SCHEMA}, lambda t: not jsonschema.validate(json.loads(t), SCHEMA)),
    ],
)
def test_every_sample_satisfies_its_constraint(tiny, constraint, is_valid):
    for completion in tiny.generate("x", n=12, seed=0, temperature=3, **constraint):
        assert is_valid(completion.text)
        assert (completion.stop_reason, completion.grammar_complete) == (EOS, True)


def test_the_stop_set_is_allowed_exactly_while_the_grammar_is_satisfied(tiny):
    settings = {"regex": "a{3,}", "stop_token_ids": [SEMICOLON], "logit_bias": {SEMICOLON: 100}}
    assert one(tiny, **settings).token_ids == list(b"aaa;")
    assert one(tiny, min_tokens=5, **settings).token_ids == list(b"aaaaa;")
    assert one(tiny, regex="a{3,}", logit_bias={SEMICOLON: 100, EOS: 50}).stop_reason == EOS


@pytest.mark.parametrize("settings", [{"min_tokens": 9}, {"ignore_eos": True}])
def test_a_spent_grammar_ends_regardless(tiny, settings):
    assert one(tiny, choice=["no"], **settings).token_ids == [*b"no", EOS]


def test_ignore_eos_holds_while_the_grammar_can_go_on(tiny):
    assert one(tiny, regex="a{1,4}", ignore_eos=True, logit_bias={EOS: 100}).text == "aaaa"


def test_a_dead_end_names_the_id(tiny):
    error = one(tiny, regex="a;b", stop_token_ids=[SEMICOLON])
    assert isinstance(error, SamplingError)
    assert f"id {SEMICOLON}" in str(error)


def test_special_tokens_are_banned_unless_named(tiny):
    eager = {"logit_bias": {TOOL: 100, 260: 100}, "max_tokens": 8}
    assert max(one(tiny, json_schema={"type": "string"}, **eager).token_ids) <= EOS
    assert one(tiny, choice=["<|tool|>"], logit_bias={TOOL: 100}).token_ids == [*b"<|tool|>", EOS]
    named = one(tiny, grammar=f'root ::= "a" Token({TOOL})')
    assert (named.token_ids, named.grammar_complete) == ([97, TOOL, EOS], True)


@pytest.mark.parametrize(
    ("settings", "text", "complete"),
    [
        ({"regex": "abcd", "stop": "cd"}, "ab", False),
        ({"regex": "ab", "stop_token_ids": [260], "logit_bias": {260: 100}}, "ab", True),
        ({"regex": "abcd", "stop": "cd", "include_stop_str_in_output": True}, "abcd", True),
        ({"regex": "ab(cd)?", "stop": "cd", "min_tokens": 3}, "ab", True),
        ({"regex": "ab", "max_tokens": 2}, "ab", True),
        ({"regex": "abc", "max_tokens": 2}, "ab", False),
    ],
)
def test_grammar_complete_judges_the_text_after_the_cut(tiny, settings, text, complete):
    completion = one(tiny, **settings)
    assert (completion.text, completion.grammar_complete) == (text, complete)


def test_a_cut_inside_a_token_is_judged_by_its_bytes(smol):
    [token] = smol.checkpoint.encode(" planet")
    settings = {"regex": " pla(net)?", "logit_bias": {token: 100}}
    assert one(smol, stop="net", **settings).grammar_complete is True
    assert one(smol, stop="et", **settings).grammar_complete is False


def test_json_whitespace_is_bounded(tiny):
    completion = one(tiny, json_schema={"type": "array", "maxItems": 0}, logit_bias={32: 100})
    assert (json.loads(completion.text), completion.finish_reason) == ([], "stop")


def test_an_unenforced_keyword_is_approximate(byte_checkpoint):
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}
    with LLM(byte_checkpoint) as llm, pytest.warns(ApproximateWarning, match="uniqueItems") as seen:
        done = llm.generate("x", n=2, json_schema=schema, max_tokens=2)
    assert [completion.approximate for completion in done] == [["json_schema"]] * 2
    assert len(seen) == 1
    with LLM(byte_checkpoint, strict=True) as llm, pytest.raises(GenerationError, match="strict"):
        llm.generate("x", json_schema=schema)


@pytest.mark.parametrize(
    "constraint",
    [{"regex": "("}, {"grammar": "root ::= x"}, {"json_schema": {"type": "strnig"}}],
)
def test_a_bad_constraint_names_its_setting(tiny, constraint):
    error = one(tiny, **constraint)
    assert isinstance(error, SettingError)
    assert str(error).startswith(f"{next(iter(constraint))} cannot be compiled")


def test_large_grammars_leave_room_to_compile_a_small_one(byte_checkpoint, monkeypatch):
    release, compile_now = threading.Event(), Compiler.compile

    def compile_slowly(self, setting, source, lead):
        assert source == "small" or release.wait(60)
        return compile_now(self, setting, source[:5])

    monkeypatch.setattr(Compiler, "compile", compile_slowly)

    async def scenario():
        cache = GrammarCache(byte_checkpoint)
        sources = ["a" * (40_000 + number) for number in range(20)] + ["small"]
        tasks = [asyncio.create_task(cache.get(SamplingParams(regex=each))) for each in sources]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        release.set()
        await asyncio.gather(*tasks)
        return done == {tasks[-1]}

    assert asyncio.run(scenario())


@pytest.mark.parametrize("bound", ["GRAMMARS", "BYTES", "ITEMS"])
def test_the_cache_drops_the_least_recently_used(byte_checkpoint, monkeypatch, bound):
    async def scenario():
        cache = GrammarCache(byte_checkpoint)

        async def used(letter):
            grammar = await cache.get(SamplingParams(regex=f"{letter}{{50}}"))
            assert grammar.is_satisfied_by(letter.encode() * 50, 0)
            return grammar

        a, b = await used("a"), await used("b")
        most = {"GRAMMARS": 2, "BYTES": a.size_bytes * 1.5, "ITEMS": a.item_count() * 1.5}[bound]
        monkeypatch.setattr(f"endstop.grammar.cache._MAX_CACHED_{bound}", most)
        await used("a")
        await used("c")
        return await used("a") is a, await used("b") is b

    assert asyncio.run(scenario()) == (True, False)


def test_a_compiled_grammar_gives_the_garbage_collector_little_to_walk(byte_checkpoint):
    compiler = Compiler(byte_checkpoint)
    gc.collect()
    before = len(gc.get_objects())
    grammar = compiler.compile("regex", "a?b" * 5000)
    gc.collect()
    assert len(gc.get_objects()) - before < 500
    assert grammar.is_satisfied_by(b"b" * 5000, 0)


def test_a_slow_compile_runs_once_and_stalls_no_one(byte_checkpoint, monkeypatch):
    release, compiled, compile_now = threading.Event(), [], Compiler.compile

    def compile_slowly(self, setting, source, lead):
        compiled.append(source)
        assert source != "slow" or release.wait(60)
        return compile_now(self, setting, source)

    monkeypatch.setattr(Compiler, "compile", compile_slowly)

    async def scenario():
        async with AsyncLLM(byte_checkpoint) as llm:
            slow = asyncio.create_task(llm.generate(["a", "b"], regex="slow"))
            cancelled = asyncio.create_task(llm.generate("c", regex="slow"))
            await llm.generate([Request("a", regex="quick"), Request("a", max_tokens=3)])
            assert not slow.done()
            cancelled.cancel()
            release.set()
            return await slow + await llm.generate("d", regex="slow")

    assert [completion.text for completion in asyncio.run(scenario())] == ["slow"] * 3
    assert sorted(compiled) == ["quick", "slow"]
