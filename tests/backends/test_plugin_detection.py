"""What the client does when the plug-in comes and goes. tests/engines runs the real one."""

from contextlib import ExitStack

import pytest

from endstop import LLM, ApproximateWarning, EngineError, RefusedError, Request
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving

SEEDED = Request(script("abc"), seed=7, max_tokens=20, top_p=0.9, min_p=0.1)


@pytest.fixture
def connect(probe_checkpoint):
    with ExitStack() as stack:

        def connect(*protocols):
            fakes = [stack.enter_context(serving(FakeVllm())) for _ in protocols]
            for fake, protocol in zip(fakes, protocols, strict=True):
                fake.plugin = protocol
            llm = LLM(probe_checkpoint, "vllm", [fake.url for fake in fakes])
            return *fakes, stack.enter_context(llm)

        yield connect


def test_a_cut_stream_keeps_its_seed(connect):
    fake, llm = connect(1)
    fake.faults = [("cut", 900)]
    *_, last = llm.stream(SEEDED)
    assert len(fake.requests) == 2
    assert (last.completion.seed, last.completion.approximate) == (7, [])
    assert llm.generate(script("a"), max_tokens=1)[0].seed is not None


def test_greedy_tokens_from_a_worker_without_it_are_not_taken_for_samples(connect):
    fake, llm = connect(1)
    fake.gives_records = False
    [error] = llm.generate(SEEDED, return_exceptions=True)
    assert "plug-in did not draw" in str(error)


def test_an_engine_that_restarts_without_it_is_treated_as_plain(connect):
    fake, llm = connect(1)
    fake.pause = 0.02
    stream = llm.stream(SEEDED)
    next(stream)
    fake.kill()
    fake.plugin = None
    fake.revive()
    with pytest.warns(ApproximateWarning, match="min_p"):
        *_, last = stream
    assert (len(last.completion.token_ids), last.completion.seed) == (20, None)
    with pytest.raises(RefusedError, match="only raw logprobs"):
        llm.score(script("a"), "b", temperature=0.5, logprobs_mode="tempered")


def test_a_seed_is_approximate_in_a_pool_where_only_some_have_it(connect):
    *_, llm = connect(1, None)
    with pytest.warns(ApproximateWarning, match="only some replicas"):
        [done] = llm.generate(script("a"), seed=1, max_tokens=2)
    assert (done.seed, done.approximate) == (None, ["seed"])


def test_another_protocol_is_refused(connect):
    with pytest.raises(EngineError, match="same release of Endstop"):
        connect(2)
