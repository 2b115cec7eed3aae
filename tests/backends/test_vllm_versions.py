"""Older releases of vLLM, on a stand-in. tests/deployed has the real 0.25."""

import pytest

from endstop import LLM, RefusedError
from endstop.backends.outside.versions import parse_version
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving


@pytest.fixture
def served(probe_checkpoint, release):
    with (
        serving(FakeVllm(release)) as fake,
        LLM(probe_checkpoint, "vllm", fake.url, engine_logprobs_mode="raw") as llm,
    ):
        yield fake, llm


@pytest.mark.parametrize("release", ["0.25.1", "0.35.0", "0.1.dev1+g0"])
def test_top_logprobs_beside_an_unlikely_token_are_whole_or_refused(served, release):
    _, llm = served
    for count in (1, 3, 19, 20, 20):
        [done] = llm.generate(script("a"), max_tokens=1, logprobs=count, return_exceptions=True)
        if count == 20 and release != "0.35.0":  # the stand-in has no other route
            assert isinstance(done, RefusedError)
        else:
            assert list(done.top_logprobs[0]) == list(range(200, 200 + count))


@pytest.mark.parametrize("release", ["0.25.1", "0.35.0"])
def test_a_stream_that_the_engine_aborts_is_not_resumed(served):
    fake, llm = served
    fake.pause, stream = 0.005, llm.stream(script("a"), max_tokens=1000)
    next(stream)
    fake.paused = "abort"
    assert (list(stream)[-1].completion.finish_reason, len(fake.requests)) == ("abort", 1)


@pytest.mark.parametrize("release", ["0.1.dev1+g0"])
def test_a_route_that_ignores_stream_is_asked_once(served):
    fake, llm = served
    assert list(llm.stream(script("hi"), max_tokens=2))[-1].completion.text == "hi"
    assert len(fake.requests) == 1


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("0.5.15.post1", (0, 5, 15)), ("v1.3.0rc14", (1, 3, 0)), ("0.0.0.dev1", ()), (None, ())],
)
def test_versions(text, numbers):
    assert parse_version(text) == numbers


@pytest.mark.parametrize("release", ["0.35.0"])
@pytest.mark.parametrize(("regex", "is_sent"), [(r"(\w+\s?){1,200}", False), (r"[\w ]+", True)])
def test_a_grammar_that_would_stall_the_engine_is_upheld_here(served, regex, is_sent):
    fake, llm = served
    [done] = llm.generate(script("two words"), regex=regex, max_tokens=9)
    assert (done.text, done.grammar_complete, done.approximate) == ("two words", True, [])
    assert ("structured_outputs" in fake.requests[-1]["sampling_params"]) == is_sent
