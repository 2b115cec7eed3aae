"""What every request has, since each is prepared once and runs through one loop."""

import copy
import json
import pickle
import tracemalloc
from dataclasses import asdict, replace

import pytest

from endstop import (
    LLM,
    ApproximateWarning,
    AsyncLLM,
    Checkpoint,
    RefusedError,
    Request,
    SettingError,
)
from endstop.contract.sample import Chunk
from endstop.contract.support import Support, Verdict
from endstop.engine.sequence import Sequence
from endstop.kernels import layout as at
from endstop.prepare import prepare
from endstop.sampling.finish import Finisher
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.scripted import ScriptedBackend

VERSION = {"version": "v", "start": 0, "end": 9}


def test_a_prompt_is_rendered_once_and_shared_by_its_samples(byte_checkpoint, monkeypatch):
    renders, render = [], Checkpoint.render
    monkeypatch.setattr(Checkpoint, "render", lambda *given: renders.append(1) or render(*given))
    backend = ScriptedBackend(b"ab")
    backend.context_length = 1 << 20
    with LLM(byte_checkpoint, backend) as llm:
        tracemalloc.start()
        done = llm.generate([7] * 32_000, n=64, max_tokens=2)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (len(renders), len({id(each.prompt_token_ids) for each in done})) == (1, 1)
    assert peak < 16 * 8 * 32_000


def test_samples_in_the_engines_queue_hold_no_copy_of_their_prompt(byte_checkpoint):
    samples = prepare(byte_checkpoint, 1 << 20, Request([7] * 32_000, n=64)).samples(0, 1, True)
    tracemalloc.start()
    queued = [Sequence(sample, None, byte_checkpoint) for sample in samples]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 8 * 32_000
    assert queued[0].token_ids == [7] * 32_000


def test_a_change_to_one_samples_prompt_never_reaches_another(tiny):
    first, second = tiny.generate("ab", n=2, max_tokens=1)
    with pytest.raises(TypeError, match="Change a copy"):
        first.prompt_token_ids.append(1)
    for own in (
        copy.copy(first.prompt_token_ids),
        pickle.loads(pickle.dumps(first)).prompt_token_ids,
    ):
        own.append(1)
    for stored in (copy.deepcopy([first, second]), pickle.loads(pickle.dumps([first, second]))):
        stored[0].prompt_token_ids += [1]
        assert stored[1] == second
    assert {type(each["prompt_token_ids"]) for each in (asdict(first), first.to_dict())} == {list}
    first.prompt_token_ids += [1]
    assert (first.prompt_token_ids, json.dumps(second.prompt_token_ids)) == (
        [97, 98, 1],
        "[97, 98]",
    )
    tiny.generate("ab", max_tokens=1)[0].prompt_token_ids.append(1)  # a lone sample owns its list


@pytest.mark.parametrize("settings", [{}, {"beam_width": 2}])
def test_a_salt_splits_the_prefix_cache_and_changes_no_token(byte_checkpoint, settings):
    with LLM(byte_checkpoint, params={"max_tokens": 1, **settings}) as llm:
        scheduler, computed, tokens = llm.backend.thread.engine.scheduler, [], set()
        for salts in ([None], ["a"], ["a"], [""], [7], ["7"], ["b", "c"]):
            before = scheduler.computed_tokens
            done = llm.generate([Request(list(range(65)), seed=1, cache_salt=s) for s in salts])
            computed.append(scheduler.computed_tokens - before)
            tokens |= {(*each.token_ids, *each.approximate) for each in done}
    assert (computed, len(tokens)) == ([65, 65, 1, 1, 65, 1, 130], 1)


def test_a_salt_is_on_every_request_of_a_sample(probe_checkpoint):
    with serving(FakeVllm()) as fake, LLM(probe_checkpoint, "vllm", fake.url, strict=True) as llm:
        fake.faults, fake.pause = [("cut", 300)], 0.001
        stream = llm.stream(script("abc"), max_tokens=900, cache_salt="step 3")
        [next(stream) for _ in range(5)]
        llm.resume(pickle.loads(pickle.dumps(stream.close()[0])))
        assert [request["cache_salt"] for request in fake.requests] == ["step 3"] * 3
        llm.generate(
            [Request(script("a"), cache_salt=s) for s in ("a/b", "a@b", "a" * 129)], max_tokens=1
        )
    hashed = {request["cache_salt"] for request in fake.requests[3:]}  # vLLM would refuse them
    assert [salt.isalnum() and len(salt) for salt in hashed] == [64] * 3


@pytest.mark.parametrize("salt", [True, 1.10, ["a"], "a" * 5000, "\ud800"])
def test_a_salt_is_text_of_a_bounded_length(salt):
    with pytest.raises(SettingError, match="cache_salt"):
        Request("a", cache_salt=salt)


def test_a_backend_that_says_nothing_of_a_salt_is_approximate(byte_checkpoint):
    salted = Request("x", max_tokens=1, cache_salt="a")
    with LLM(byte_checkpoint, ScriptedBackend(b"a")) as llm, pytest.warns(ApproximateWarning):
        assert llm.generate(salted)[0].approximate == ["cache_salt"]
    with LLM(byte_checkpoint, ScriptedBackend(b"a"), strict=True) as llm:
        assert isinstance(llm.generate(salted, return_exceptions=True)[0], RefusedError)
        llm.backend.verdicts = [Verdict("cache_salt", Support.NATIVE)]
        assert llm.generate(salted)[0].approximate == []


def test_a_users_backend_reads_the_sample_and_follows_the_grammar(byte_checkpoint):
    class FirstAllowed(ScriptedBackend):
        async def generate(self, job):
            sample = replace(job.sample, prompt_token_ids=[1, 2])
            assert sample.model_input.token_ids == [1, 2]
            token = int(job.grammar.cursor(sample).allowed(True).argmax())
            self.satisfied = job.grammar.is_satisfied_by(sample.output_token_ids, 0)
            yield Chunk([token], None, None, None, None, {"weight_versions": [VERSION]})

    with LLM(byte_checkpoint, FirstAllowed([])) as llm:
        [done] = llm.generate("x", regex="ab")
        assert (done.text, done.grammar_complete, llm.backend.satisfied) == ("ab", True, True)
    assert done.weight_versions == [VERSION | {"end": 3}]


def test_a_wrapper_around_our_backend_keeps_its_retries_and_seeds(probe_checkpoint):
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    legs = {"min_tokens": 3, "max_tokens": 6, "stop_token_ids": [1], "ignore_eos": True}
    request = Request(script("abcdef"), seed=5, cache_salt="a", **legs)
    with serving(FakeVllm()) as fake:
        inner = AsyncLLM(probe_checkpoint, "vllm", fake.url).backend
        with LLM(probe_checkpoint, Wrapper(inner), strict=True) as llm:
            fake.faults = [None, 429]
            [done] = llm.generate(request)
    assert (done.text, done.seed, len(fake.requests)) == ("abcdef", 5, 3)
    assert fake.requests[1] == fake.requests[2]


@pytest.mark.timeout(60)
def test_a_kernel_that_ends_a_sequence_too_early_costs_nothing(tiny, monkeypatch):
    request, judge = Request("a", seed=1, max_tokens=9, ignore_eos=True), Finisher.judge
    [expected] = tiny.generate(request)

    def ends_at_once(*arguments):
        judgements = judge(*arguments)
        judgements[:, at.REASON] = at.STOP_STRING
        return judgements

    monkeypatch.setattr(Finisher, "judge", ends_at_once)
    assert tiny.generate(request) == [expected]
    [search] = tiny.generate("a", beam_width=2, max_tokens=9, return_exceptions=True)
    assert "cannot resume" in str(search)


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
@pytest.mark.parametrize(
    ("settings", "mode"),
    [({"temperature": 0.5}, "processed"), ({"top_k": 2}, "processed"), ({}, "raw")],
)
def test_logprobs_mode_names_what_the_engine_gave(probe_checkpoint, settings, mode):
    options = {"params": {"logprobs": 0, "max_tokens": 900}, "engine_logprobs_mode": "processed"}
    with serving(FakeVllm()) as fake, LLM(probe_checkpoint, "vllm", fake.url, **options) as llm:
        fake.pause = 0.001
        stream = llm.stream(script("a"), **settings)
        assert next(stream).logprobs_mode == mode
        [aborted] = stream.close()
        for done in (aborted, llm.resume(aborted)):
            assert (done.logprobs_mode, bool(done.approximate)) == (mode, mode != "raw")
