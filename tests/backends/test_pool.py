import threading
import time
from contextlib import ExitStack

import pytest

from endstop import LLM, EngineUnavailableError, Request
from endstop.backends.pool import replica
from tests.backends.test_http import until
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving


@pytest.fixture
def replicas(probe_checkpoint, monkeypatch):
    monkeypatch.setattr(replica, "SECONDS_BETWEEN_CHECKS", 0.05)
    with ExitStack() as stack:
        fakes = [stack.enter_context(serving(FakeVllm())) for _ in range(2)]
        options = {"engine_logprobs_mode": "raw", "max_retries": 1, "health_timeout": 1}
        yield (
            fakes,
            stack.enter_context(LLM(probe_checkpoint, "vllm", [f.url for f in fakes], **options)),
        )


def test_prompts_are_spread_and_each_conversation_stays_together(replicas):
    fakes, llm = replicas
    first = llm.generate([script(letter) for letter in "abcdefgh"], n=3, max_tokens=2)
    llm.generate(
        [c.prompt_token_ids + c.token_ids + [1] for c in reversed(first[::3])], max_tokens=1
    )
    letters = [[request["token_ids"][0] for request in fake.requests] for fake in fakes]
    assert list(map(len, letters)) == [16, 16]
    assert not set(letters[0]) & set(letters[1])


def test_a_replica_killed_in_mid_stream_costs_nothing(replicas):
    fakes, llm = replicas
    requests = [
        Request(script(f"{n}界xyz"), temperature=n % 2, max_tokens=40, logprobs=0)
        for n in range(12)
    ]
    whole = llm.generate(requests)
    fakes[0].pause = fakes[1].pause = 0.01
    stream = llm.stream(requests)
    deltas = []
    while len({delta.request_index for delta in deltas}) < len(requests):
        deltas.append(next(stream))
    fakes[0].kill()
    deltas += stream
    done = sorted(
        (delta.completion for delta in deltas if delta.completion), key=lambda c: c.request_index
    )
    assert done == whole
    assert len(deltas) > 100
    assert any(len(request["token_ids"]) > 32 for request in fakes[1].requests)
    fakes[1].kill()
    assert isinstance(llm.generate(script("a"), return_exceptions=True)[0], EngineUnavailableError)


def test_a_replica_that_recovers_is_used_again(replicas):
    (flaky, _), llm = replicas
    flaky.faults, prompts = [503], (script(str(n)) for n in range(100_000))
    assert until(lambda: llm.generate(next(prompts), max_tokens=1) and len(flaky.requests) > 2)


@pytest.mark.timeout(60)
def test_a_frozen_replica_gives_up_its_requests_and_returns_when_it_thaws(replicas, caplog):
    fakes, llm = replicas
    requests = [Request(script(f"{n}xyz"), greedy=True, max_tokens=40) for n in range(8)]
    whole = llm.generate(requests)
    fakes[0].pause = fakes[1].pause = 0.01
    stream = llm.stream(requests)
    deltas = [next(stream) for _ in range(24)]
    fakes[0].freeze()
    assert llm.generate(requests) == whole
    done = [delta.completion for delta in [*deltas, *stream] if delta.completion]
    assert sorted(done, key=lambda c: c.request_index) == whole
    assert caplog.text.count(f"{fakes[0].url} did not answer in time") == 1
    fakes[0].thaw()
    prompts, fakes[0].pause, fakes[1].pause = (script(f"new{n}") for n in range(100_000)), 0, 0
    assert until(
        lambda: (
            llm.generate(next(prompts), max_tokens=1)
            and fakes[0].requests[-1]["token_ids"][0] == ord("n")
        )
    )


def test_a_slow_request_on_a_live_replica_is_left_alone(replicas):
    fakes, llm = replicas
    fakes[0].pause = fakes[1].pause = 1.5
    assert llm.generate(script("a"), max_tokens=1)[0].text == "a"
    assert len(fakes[0].requests + fakes[1].requests) == 1


@pytest.mark.timeout(60)
def test_a_pool_starts_beside_a_frozen_replica(replicas, probe_checkpoint):
    fakes, _ = replicas
    fakes[0].freeze()
    with LLM(probe_checkpoint, "vllm", [f.url for f in fakes], health_timeout=0.3) as llm:
        assert llm.generate(script("a"), max_tokens=1)[0].text == "a"


@pytest.mark.parametrize("status", [429, 500])
def test_a_replica_that_fails_every_request_costs_none(replicas, monkeypatch, status):
    monkeypatch.setattr(replica, "SECONDS_BETWEEN_CHECKS", 2)
    (broken, _), llm = replicas
    llm.update_weights("w1")
    broken.faults = [status] * 1000
    done = llm.generate([script(letter) for letter in "abcdefgh"], max_tokens=1)
    assert "".join(each.text for each in done) == "abcdefgh"
    assert broken.loads == ["w1"]


@pytest.mark.timeout(60)
def test_requests_that_queue_for_a_frozen_replica_are_never_sent_to_it(replicas, probe_checkpoint):
    fakes, _ = replicas
    options = {"health_timeout": 0.3, "max_concurrency": 2}
    with LLM(probe_checkpoint, "vllm", [f.url for f in fakes], **options) as llm:
        fakes[0].freeze()
        assert len(llm.generate(script("a"), n=12, max_tokens=1)) == 12
    fakes[0].thaw()
    time.sleep(0.3)
    assert len(fakes[0].requests) <= 2


def prompts_until_served_by(llm, fake):
    prompts, before = (script(str(n)) for n in range(100_000)), len(fake.requests)
    assert until(lambda: llm.generate(next(prompts), max_tokens=1) and fake.requests[before + 1 :])


@pytest.mark.parametrize(("restarts", "loads"), [(True, ["w1", "w1"]), (False, ["w1"])])
def test_a_replica_that_returns_gets_the_weights_only_if_it_lost_them(replicas, restarts, loads):
    (flaky, _), llm = replicas
    llm.update_weights("w1")
    flaky.faults, flaky.version = [503], "default" if restarts else flaky.version
    prompts_until_served_by(llm, flaky)
    assert (flaky.loads, flaky.version) == (loads, "1")


def test_a_replica_that_fails_during_an_update_does_not_go_back_to_the_old_weights(replicas):
    (fast, slow), llm = replicas
    llm.update_weights("w1")
    slow.load_seconds = 1
    (updating := threading.Thread(target=llm.update_weights, args=["w2"])).start()
    assert until(lambda: fast.version == "2")
    fast.faults = [503]
    prompts_until_served_by(llm, fast)
    updating.join()
    assert fast.loads == slow.loads == ["w1", "w2"]


def test_a_preamble_that_was_sent_alone_does_not_draw_every_prompt(replicas):
    fakes, llm = replicas
    llm.generate(preamble := script("a"), max_tokens=1)
    llm.generate([[*preamble, token] for token in range(200)], max_tokens=1)
    assert min(len(fake.requests) for fake in fakes) > 50
