from contextlib import ExitStack

import pytest

from endstop import LLM, EngineUnavailableError, Request
from endstop.backends import pool
from tests.backends.test_http import until
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving


@pytest.fixture
def replicas(probe_checkpoint):
    with ExitStack() as stack:
        fakes = [stack.enter_context(serving(FakeVllm())) for _ in range(2)]
        options = {"engine_logprobs_mode": "raw", "max_retries": 1}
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
    deltas = [next(stream) for _ in range(60)]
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


def test_a_replica_that_recovers_is_used_again(replicas, monkeypatch):
    monkeypatch.setattr(pool, "SECONDS_BETWEEN_CHECKS", 0.05)
    (flaky, _), llm = replicas
    flaky.faults, prompts = [503], (script(str(n)) for n in range(100_000))
    assert until(lambda: llm.generate(next(prompts), max_tokens=1) and len(flaky.requests) > 2)
