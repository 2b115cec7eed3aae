import pytest

from endstop import LLM, Request
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving, step_of

CUT_OFF = Request(script("ab!"), max_tokens=1000, min_tokens=1, stop="!")


@pytest.fixture
def served(probe_checkpoint):
    options = {"engine_logprobs_mode": "raw"}
    with serving(FakeVllm()) as fake, LLM(probe_checkpoint, "vllm", fake.url, **options) as llm:
        fake.pause = 0.005
        yield fake, llm


def test_a_request_that_is_cut_off_gets_a_version_only_where_it_is_known(served):
    _, llm = served
    assert llm.generate(CUT_OFF)[0].weight_versions == []
    llm.update_weights("folder", "one")
    assert llm.generate(CUT_OFF)[0].weight_versions == [{"version": "one", "start": 0, "end": 3}]

    stream = llm.stream(script("a"), max_tokens=1000, logprobs=0)
    next(stream)
    llm.update_weights("w2", "two")
    while step_of(next(stream).logprobs[-1]) != 2:
        pass
    [spanning] = stream.close()
    change, end = list(map(step_of, spanning.logprobs)).index(2), len(spanning.token_ids)
    assert spanning.weight_versions == [
        {"version": "one", "start": 0, "end": change},
        {"version": "two", "start": change, "end": end},
    ]


def test_the_version_is_no_longer_assumed_once_someone_else_has_updated(served):
    fake, llm = served
    llm.update_weights("folder", "ours")
    fake.version = "theirs"
    [ended] = llm.generate(script("a"), max_tokens=2)
    assert ended.weight_versions == [{"version": "theirs", "start": 0, "end": 2}]
    assert llm.generate(CUT_OFF)[0].weight_versions == []
