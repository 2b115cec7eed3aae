"""No grammar holds up other requests, and one past a limit fails alone."""

import asyncio
import itertools
import json
import threading
from types import SimpleNamespace

import pytest

from endstop import Request, SamplingError, SamplingParams, SettingError
from endstop.backends.outside.bans import Bans
from endstop.backends.protocol import Job
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.engine import mask_turn
from endstop.grammar import automaton, budget, cursor, parser
from endstop.grammar import matcher as matchers
from endstop.grammar.compiled import Compiler

SPELLINGS = [bytes([byte]) for byte in range(256)] + [b" the", b"the", b" a b c", b"a\nb"]
COMPILER = Compiler(Vocabulary(SPELLINGS, [], []))
WORDS = r"(\w+\s?){1,200}"
AMBIGUOUS = [
    ("regex", WORDS),
    ("regex", r"(\w+ ?){1,500}"),
    ("regex", r"(.*\n){1,50}"),
    ("regex", r"([a-z]+,?\s*)+"),
    ("regex", r"((\w*\s?){1,1000000}\.?)*"),
    ("grammar", "root ::= (word [ ]?){1,200}\nword ::= [a-z] word | [a-z]"),
    ("grammar", 'root ::= word | word " "? root\nword ::= [a-z]+'),
]


@pytest.fixture
def ticks(monkeypatch):
    """A clock that moves by 2 ms each time it is read, so that turns end after a few states."""
    count = itertools.count()
    clock = SimpleNamespace(monotonic=lambda: next(count) * 0.002, sleep=lambda _: None)
    for module in budget, cursor, mask_turn, matchers:
        monkeypatch.setattr(module, "time", clock)


def sample_after(output):
    settings = {"stop_set": frozenset(), "ending_ids": frozenset(), "output_token_ids": output}
    return Sample(prompt_token_ids=[0], params=SamplingParams(regex=WORDS), **settings)


@pytest.mark.parametrize(("setting", "source"), AMBIGUOUS)
def test_an_ambiguous_repeat_has_a_steady_cost_and_is_kept_from_engines(setting, source):
    grammar = COMPILER.compile(setting, source)
    matcher, costs = grammar.matcher(), []
    for token in b"some words " * 40:
        matcher.mask()
        costs.append(matcher.work)
        assert matcher.accept_token(token)
    assert max(costs[200:]) <= max(costs[:20]) < 5000
    assert not grammar.travels


def test_an_ambiguous_pattern_too_long_to_be_made_deterministic_is_kept_from_engines():
    grammar = COMPILER.compile("json_schema", json.dumps({"pattern": r"^(\w+\s?){1,50000}$"}))
    assert not grammar.travels
    assert grammar.is_satisfied_by(json.dumps("some words " * 40).encode(), 0)


@pytest.mark.parametrize(
    ("setting", "source"),
    [
        ("regex", r"[\w.]+@\w+(\.\w+){1,9}"),
        ("regex", r"(\w+\s){1,200}"),
        ("regex", r"([^\n]*\n){1,50}.*"),
        ("grammar", 'root ::= root [+*] term | term\nterm ::= [0-9]+ | "(" root ")"'),
        ("json_schema", '{"type": "object"}'),
        ("json_schema", json.dumps({"pattern": f"^{WORDS}$"})),  # it is made deterministic
        ("json_schema", '{"type": "array", "maxItems": 99, "items": {"type": "number"}}'),
        ("json_schema", '{"type": "string", "maxLength": 5000}'),
    ],
)
def test_an_ordinary_grammar_travels(setting, source):
    assert COMPILER.compile(setting, source).travels


@pytest.mark.parametrize(
    ("setting", "source", "cause"),
    [
        ("regex", "a?" * 501, "more than 1,000 symbols"),
        ("regex", "(" * 101 + "a" + ")" * 101, "nested more than 100 deep"),
        ("grammar", 'root ::= TagDispatch(("a", x))\nx ::= ([a-z]+ " "?){1,200}', "too ambiguous"),
    ],
    ids=["symbols", "nesting", "macros"],
)
def test_a_grammar_past_a_limit_is_not_compiled(setting, source, cause, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SYMBOLS", 1000)
    with pytest.raises(SettingError, match=cause):
        COMPILER.compile(setting, source)


def test_the_deepest_nesting_runs():
    grammar = COMPILER.compile("regex", "(b|a" * 100 + "){1,2}" * 100)
    assert grammar.is_satisfied_by(b"a" * 100, 0)


@pytest.mark.parametrize(("limit", "unit"), [("BYTE", "byte"), ("TOKEN", "token")])
def test_a_request_past_its_budget_fails_alone(tiny, monkeypatch, limit, unit):
    monkeypatch.setattr(budget, f"MAX_{limit}_WORK", 300)
    costly = Request("x", grammar=f"root ::= root root | [a-z] # {unit}", min_tokens=200)
    failed, done = tiny.generate([costly, Request("x", regex="ab")], return_exceptions=True, seed=0)
    assert isinstance(failed, SamplingError)
    assert f"300 parser operations for one {unit}" in str(failed)
    assert done.text == "ab"


@pytest.mark.parametrize("settings", [{"seed": 0}, {"beam_width": 2}])
def test_a_slow_mask_sits_steps_out_and_changes_nothing(tiny, settings, monkeypatch):
    requests = [Request("a", regex=WORDS, **settings), Request("b", greedy=True, ignore_eos=True)]
    expected = [each.token_ids for each in tiny.generate(requests, max_tokens=6, min_tokens=6)]
    prepare, other_ended = matchers.AutomatonMatcher.prepare, threading.Event()

    def ready_late(self, token, deadline):
        """The first mask is on time, and the rest only once the other request has ended."""
        return (not self._stride or other_ended.is_set()) and prepare(self, token, deadline)

    monkeypatch.setattr(matchers.AutomatonMatcher, "prepare", ready_late)
    slow, other = (tiny.submit(each, max_tokens=6, min_tokens=6) for each in requests)
    assert [each.token_ids for each in other.result(60)] == expected[1:]
    assert not slow.done()
    other_ended.set()
    assert [each.token_ids for each in slow.result(60)] == expected[:1]


def test_cheap_masks_go_before_costly_ones(ticks, monkeypatch):
    sources = [f".{{{length}}}" for length in range(30, 60)] + ["z"]
    *costly, cheap = [COMPILER.compile("regex", each).cursor(sample_after(())) for each in sources]
    monkeypatch.setattr(mask_turn, "SEQUENCE_TURN_SECONDS", 0.003)
    assert not any(mask_turn.MaskTurn().has_mask(each) for each in costly)
    turn = mask_turn.MaskTurn()
    turn.share_among([*costly, cheap])
    assert turn.has_mask(cheap)
    assert not any(map(turn.has_mask, costly))


def test_the_clients_check_takes_turns_on_the_loop_and_is_not_repeated(ticks, monkeypatch):
    monkeypatch.setattr(automaton, "_MAX_BYTES", 50_000)  # too little to hold the whole output
    grammar, output = COMPILER.compile("regex", WORDS), tuple(b"ab " * 128)
    moves, calls = parser.Parser.moves, []
    monkeypatch.setattr(parser.Parser, "moves", lambda *args: calls.append(0) or moves(*args))

    async def scenario():
        await grammar.catch_up(output[:192])
        bans = Bans(Job(sample_after(output[:192]), grammar), len(SPELLINGS))
        return await bans.take_in_turns([*output[192:], ord("!"), ord("a")]), bans.rejected

    async def beside_another_task():
        task, most = asyncio.create_task(scenario()), 0
        while not task.done():
            calls.clear()
            await asyncio.sleep(0)
            most = max(most, len(calls))
        return task.result(), most

    result, most_in_a_turn = asyncio.run(beside_another_task())
    assert result == (192, [ord("!")])
    assert most_in_a_turn < 10
    calls.clear()
    assert grammar.is_satisfied_by(output, 0)
    assert len(calls) <= 1
