"""SGLang's releases, flags and routers, on a stand-in. tests/deployed has the real ones."""

import itertools
import random
from contextlib import ExitStack

import pytest

from endstop import LLM, EngineError, RefusedError, Request, SamplingParams
from endstop.backends.adapters.sglang import wire
from endstop.backends.outside import probing
from endstop.backends.outside.dialect import Leg
from endstop.backends.outside.server_connection import Reading
from endstop.contract.model_input import ModelInput
from tests.support.fake_sglang import FakeSglang, serving

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
OLD, DETERMINISTIC = {"version": "0.5.12"}, {"enable_deterministic_inference": True}
EAGLE = {"speculative_algorithm": "EAGLE"}
ROUTES = pytest.mark.parametrize("route", ["direct", "router", "router with hidden workers"])


@pytest.fixture
def connect(probe_checkpoint):
    def connect(route, flags, **options):
        fake = worker = stack.enter_context(serving(FakeSglang(**flags)))
        if route != "direct":
            urls = [worker.url] if route == "router" else ["grpc://worker"]
            fake = stack.enter_context(serving(FakeSglang(urls, **flags)))
        fake.worker = worker
        return fake, stack.enter_context(LLM(probe_checkpoint, "sglang", fake.url, **options))

    with ExitStack() as stack:
        yield connect


def outcome(llm, **settings):
    [done] = llm.generate(Request([1], max_tokens=4, **settings), return_exceptions=True)
    return "refused" if isinstance(done, RefusedError) else done.approximate


@ROUTES
@pytest.mark.parametrize("flags", [DETERMINISTIC, OLD | DETERMINISTIC])
def test_unseeded_samples_are_independent_in_deterministic_mode(connect, route, flags):
    _, llm = connect(route, flags)
    done = llm.generate([[1]] * 2, n=4, max_tokens=60)
    assert len({each.text for each in done}) == 8


@ROUTES
@pytest.mark.parametrize(
    ("flags", "seed", "min_p"),
    [
        ({}, [], []),
        (OLD, ["seed"], []),
        (OLD | DETERMINISTIC, [], "refused"),
        (OLD | EAGLE, ["seed"], ["min_p"]),
    ],
)
def test_what_a_mode_ignores_is_declared_and_what_kills_it_is_never_sent(
    connect, route, flags, seed, min_p
):
    fake, llm = connect(route, flags)
    assert (outcome(llm, seed=1), outcome(llm, min_p=0.1), fake.is_dead) == (seed, min_p, False)
    assert llm.backend.context_length == 1018


@ROUTES
def test_what_a_router_drops_is_declared_or_refused(connect, route):
    _, llm = connect(route, {})
    found = [
        outcome(llm, logit_bias={66: 5}),
        outcome(llm, cache_salt="a"),
        outcome(llm, extra={"custom_params": {}}),
    ]
    assert found == ([[], [], []] if route == "direct" else ["refused", ["cache_salt"], ["extra"]])
    assert "A" not in llm.generate([1], max_tokens=9, bad_words=["A"], seed=1)[0].text


def test_a_restart_while_a_sample_waits_for_a_probe_does_not_hide_a_dropped_bias(
    connect, monkeypatch
):
    async def mode_across_a_restart(connection):
        await connection.start()

    monkeypatch.setattr(probing, "mode", mode_across_a_restart)
    _, llm = connect("router", {})
    assert outcome(llm, logit_bias={66: 5}, logprobs=0) == "refused"


def test_a_router_refuses_updates_and_its_workers_never_see_the_key(connect):
    fake, llm = connect("router", {}, api_key="for-the-router")
    assert (fake.keys, fake.worker.keys) == ({"Bearer for-the-router"}, {None})
    with pytest.raises(RefusedError, match="own URLs"):
        llm.update_weights("folder")


@pytest.mark.parametrize(("flags", "rejects"), [({"version": "0.5.8"}, "Token"), ({}, "::=")])
def test_a_grammar_that_the_engine_cannot_compile_is_upheld_here(connect, flags, rejects):
    fake, llm = connect("direct", flags)
    fake.rejects = rejects
    [done] = llm.generate([1], regex="xyz", max_tokens=9)
    assert (done.text, done.grammar_complete, done.approximate) == ("xyz", True, [])
    assert outcome(llm, regex="xyz", top_p=0.9) == ["regex"]


def test_a_group_waits_for_one_prefill_of_a_long_prompt(connect):
    fake, llm = connect("direct", {})
    llm.generate([[1] * 300, [2] * 10], n=3, max_tokens=2)
    lengths = {1: [], 2: []}
    for body in fake.requests:
        lengths[body["input_ids"][0]].append(body["sampling_params"]["max_new_tokens"])
    assert lengths == {1: [1, 2, 2, 2], 2: [2, 2, 2]}


def events(layout, ids, ends, abort, with_logprobs):
    """A stream that is read after each of `ends` tokens, as each release writes it."""

    def event(listed, rows, total, finish=None):
        meta = {"completion_tokens": total, "finish_reason": finish}
        if with_logprobs:
            meta["output_token_logprobs"] = [[-place, ids[place], None] for place in rows]
        return {"output_ids": listed, "meta_info": meta}

    for start, end in itertools.pairwise([0, *ends]):
        delta, whole, aborted = range(start, end), range(end), {"type": "abort"}
        if abort and end == len(ids):  # the tokens since `start` were still queued
            yield {
                "cumulative": event(ids, whole, end, aborted),
                "cumulative, 0.5.12": event(ids[-1:], whole, end, aborted),
                "deltas": event(ids[start:] + ids[-1:], [*delta, *whole], end, aborted),
                "deltas, 0.5.8": event(ids[-1:], whole, end, aborted),
            }[layout]
        elif layout == "deltas":
            yield event(ids[start:end], delta, end)
        elif layout == "deltas, 0.5.8":  # only the last delta that was queued, and rows run ahead
            yield event(ids[end - 1 : end], range(min(end + 1, len(ids))), end)
        else:
            yield event(ids[:end], whole, end)


@pytest.mark.parametrize("layout", ["cumulative", "cumulative, 0.5.12", "deltas", "deltas, 0.5.8"])
@pytest.mark.parametrize("is_known", [True, False])
def test_no_layout_of_a_stream_loses_or_doubles_a_token(layout, is_known):
    draw = random.Random(0)
    streaming = wire.Streaming(layout.startswith("deltas") if is_known else None)
    for _ in range(300):
        ids, abort = [draw.randrange(3) for _ in range(draw.randint(1, 7))], draw.random() < 0.7
        ends = sorted({*draw.sample(range(1, len(ids) + 1), draw.randint(0, len(ids))), len(ids)})
        ends += [len(ids)] * (abort and draw.random() < 0.5)
        with_logprobs = layout == "deltas, 0.5.8" or draw.random() < 0.5
        params = SamplingParams(logprobs=0 if with_logprobs else None)
        reading = Reading(Leg(ModelInput([1]), params, streamed=True))
        stream = list(events(layout, ids, ends, False, with_logprobs))
        stream[-1:] = list(events(layout, ids, ends, abort, with_logprobs))[-1:]
        for event in stream:
            wire.read(event, reading, streaming, None)
        got = reading.chunk.token_ids
        # An abort that names only its last id, with no logprobs, may leave a true beginning.
        assert got == (ids[: len(got)] if abort and not with_logprobs else ids)
        assert len(got) >= ([0, *ends][-2])
        assert reading.logprobs == [-place for place in range(len(got)) if with_logprobs]


@pytest.mark.parametrize("route", ["direct", "router"])
def test_another_tokenizer_is_refused_and_one_that_is_not_shown_is_warned_of(
    connect, route, caplog, probe_checkpoint
):
    named = {"model_path": "org/another"}
    with pytest.raises(EngineError, match="tokenizer is not that of"):
        outcome(connect(route, named | {"decode": str})[1])
    assert outcome(connect(route, named | {"decode": probe_checkpoint.tokenizer.decode})[1]) == []
    assert not caplog.messages
    assert outcome(connect(route, named)[1]) == []
    [message] = caplog.messages
    assert "serves 'org/another', and cannot show" in message
