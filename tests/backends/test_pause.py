"""Pausing, and updates that a trainer pushes to the engines itself."""

import itertools
import time
from contextlib import ExitStack

import pytest

from endstop import LLM, EngineError, GenerationError, RefusedError, Request, SettingError
from tests.engines.behaviours import check_pause_and_update, script
from tests.support.fake_vllm import FakeVllm, serving, step_of
from tests.support.scripted import ScriptedBackend
from tests.support.speaker import eventually

RELEASES = ["0.35.0", "0.25.1"]


def vllm(release):
    fake = FakeVllm(release)
    fake.first_version, fake.pause = "default", 0.002
    return fake


def steps_by_version(done):
    return {
        each["version"]: set(map(step_of, done.logprobs[each["start"] : each["end"]]))
        for each in done.weight_versions
    }


def test_on_the_embedded_engine(probe_folder):
    with LLM(probe_folder) as llm:
        check_pause_and_update(llm, probe_folder, push=llm.update_weights)


def test_a_seeded_sample_is_the_same_with_pauses(tiny):
    request = Request("Hi", seed=1, max_tokens=200, ignore_eos=True, regex="[a-z]{200}", logprobs=0)
    [whole], running = tiny.generate(request), tiny.submit(request)
    while not running.done():
        tiny.pause_generation()
        tiny.resume_generation()
        time.sleep(0.01)
    assert running.result()[0].token_ids == whole.token_ids


def test_an_abort_reaches_what_waits(tiny):
    tiny.pause_generation()
    waiting = tiny.submit("Hi")
    time.sleep(0.05)
    tiny.abort()
    tiny.resume_generation()
    assert [(each.finish_reason, each.token_ids) for each in waiting.result()] == [("abort", [])]


@pytest.mark.parametrize("can_be_told", [True, False])
@pytest.mark.parametrize("release", RELEASES)
def test_later_tokens_carry_a_declared_version(probe_checkpoint, release, can_be_told):
    with serving(fake := vllm(release)), LLM(probe_checkpoint, "vllm", fake.url) as llm:
        fake.has_dev_routes = can_be_told
        running = llm.stream(script("ab"), max_tokens=300, logprobs=0)
        for step in (1, 2):
            before = fake.tokens
            next(running)
            eventually(lambda before=before: fake.tokens > before + 5)
            llm.pause_generation()
            eventually(lambda: not fake.running)
            fake.step = step  # the trainer's own push
            llm.resume_generation(f"v{step}")
        done = list(running)[-1].completion
        llm.generate(script("ab"), max_tokens=1, cache_salt="mine")
        salts = [each.get("cache_salt") for each in fake.requests if each["token_ids"][0] == 97]
    knows_the_first = can_be_told and not fake.is_old
    assert steps_by_version(done) == {"v1": {1}, "v2": {2}} | (
        {"default": {0}} if knows_the_first else {}
    )
    assert (len(done.token_ids), done.finish_reason, done.approximate) == (300, "length", [])
    assert len(set(salts)) == len(salts) == 4


@pytest.mark.parametrize("release", RELEASES)
def test_a_replica_that_restarts_stays_out_until_the_next_update(probe_checkpoint, release):
    numbers = itertools.count()  # a prompt that has been seen goes where it went before

    def steps(count=12):
        prompts = [script(f"{next(numbers)}") for _ in range(count)]
        results = llm.generate(prompts, max_tokens=3, logprobs=0)
        return [steps_by_version(each) for each in results]

    with ExitStack() as stack:
        first, second = fakes = [stack.enter_context(serving(vllm(release))) for _ in range(2)]
        urls = [each.url for each in fakes]
        llm = stack.enter_context(LLM(probe_checkpoint, "vllm", urls, max_retries=0))
        first.step = second.step = 1
        llm.resume_generation("1")
        assert steps() == [{"1": {1}}] * 12
        second.restart()
        assert steps() + steps() == [{"1": {1}}] * 24
        llm.pause_generation()
        first.step = second.step = 2
        llm.resume_generation("2")
        before = second.tokens
        eventually(lambda: steps() != [{"2": {2}}] * 12 or second.tokens > before + 3)
        assert steps() == [{"2": {2}}] * 12
        first.restart(), second.restart()
        with pytest.raises(GenerationError, match="resume with a version again"):
            steps(1)


def test_versions_around_a_pause_on_an_engine_that_was_found_updated(probe_checkpoint):
    (fake := vllm("0.35.0")).first_version = "step-100"
    with serving(fake), LLM(probe_checkpoint, "vllm", fake.url) as llm:
        next(running := llm.stream(script("ab"), max_tokens=200))
        llm.pause_generation()
        llm.resume_generation()
        whole = {"version": "step-100", "start": 0, "end": 200}
        assert list(running)[-1].completion.weight_versions == [whole]
        llm.resume_generation("101")
        assert llm.update_weights("w3") == "102"


def test_a_frozen_replica_neither_holds_up_a_declaration_nor_takes_it(probe_checkpoint):
    with (
        serving(first := vllm("0.35.0")),
        serving(second := vllm("0.35.0")),
        LLM(probe_checkpoint, "vllm", [first.url, second.url], health_timeout=3600) as llm,
    ):
        second.freeze()
        llm.backend._replicas[1].leave_out("it is frozen")
        first.step = 1
        llm.resume_generation("1")
        second.thaw()
        for number in range(20):
            [done] = llm.generate(script(f"{number}"), max_tokens=5, logprobs=0)
            assert steps_by_version(done) == {"1": {1}}


def test_a_declaration_that_fails_leaves_the_pause_on(probe_checkpoint):
    with serving(fake := vllm("0.35.0")), LLM(probe_checkpoint, "vllm", fake.url) as llm:
        with pytest.raises(SettingError, match="trainer's step"):
            llm.resume_generation("default")
        fake.kill()
        with pytest.raises(EngineError):
            llm.resume_generation("1")
        assert llm.is_paused
    with LLM(probe_checkpoint, ScriptedBackend(b"a")) as llm, pytest.raises(RefusedError):
        llm.resume_generation("1")
