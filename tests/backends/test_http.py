import asyncio
import logging
import os
import resource
import signal
import threading
import time
import traceback

import pytest

from endstop import LLM, AsyncLLM, EngineError, EngineUnavailableError, Request, SettingError
from endstop.backends import continuation
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving

REQUEST = Request(
    script("a界 END b"), greedy=True, logprobs=0, max_tokens=20, stop=[*"wxyz", "END"]
)


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(continuation, "_FIRST_PAUSE_SECONDS", 0.001)
    with serving(FakeVllm()) as fake:
        yield fake


@pytest.fixture
def connect(fake, probe_checkpoint):
    return lambda **options: LLM(
        probe_checkpoint, "vllm", fake.url + "/v1/", engine_logprobs_mode="raw", **options
    )


def until(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_cut_at_any_point_of_a_greedy_stream_changes_nothing(fake, connect):
    with connect() as llm:
        [whole] = llm.generate(REQUEST)
        assert (whole.text, whole.logprobs) == ("a界 ", list(range(-33, -41, -1)))
        resumed_from = set()
        for cut in range(0, 1100, 11):
            fake.faults = [("cut", cut)]
            deltas = list(llm.stream(REQUEST))
            assert deltas[-1].completion == whole
            assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids
            resumed_from.add(len(fake.requests[-1]["token_ids"]) - 32)
    assert resumed_from == set(range(8))


def test_a_stream_that_falls_silent_is_resumed(fake, connect):
    fake.faults = [("stall", 300)]
    with connect(timeout=0.3) as llm:
        assert llm.generate(REQUEST)[0].text == "a界 "
    assert len(fake.requests) == 2


def test_a_cut_sampled_stream_keeps_its_prefix_and_its_budget(fake, connect):
    fake.faults = [("cut", 300)] * 20  # more than the retries, since each makes progress
    with connect(max_retries=1) as llm:
        *_, last = llm.stream(Request(script("abcdefghij"), seed=1, max_tokens=9))
    assert (last.completion.text, last.completion.seed) == ("abcdefghi", None)
    seeds = [request["sampling_params"]["seed"] for request in fake.requests]
    assert len(set(seeds)) == len(seeds) > 3


@pytest.mark.parametrize(
    ("faults", "kind", "message"),
    [
        ([429, 500, 503], None, ""),
        (["hang"], None, ""),
        ([503] * 4, EngineUnavailableError, "answered 503: fault 503"),
        (["hang"] * 4, EngineUnavailableError, "did not answer in time"),
        ([400], EngineError, "answered 400: fault 400"),
        (["junk"], EngineError, "not JSON"),
    ],
)
def test_retries_and_typed_errors(fake, connect, faults, kind, message):
    with connect(max_retries=3, timeout=0.5) as llm:
        fake.faults = list(faults)
        [result] = llm.generate(script("hi"), max_tokens=2, return_exceptions=True)
    if kind is None:
        assert result.text == "hi"
    else:
        assert (type(result), len(fake.requests)) == (kind, len(faults))
        assert message in str(result)


def test_connections_are_pooled_and_bounded(fake, connect):
    fake.pause = 0.001
    with connect(max_concurrency=3) as llm:
        llm.generate([script("hi")] * 20, max_tokens=3)
        list(llm.stream([script("hi")] * 20, max_tokens=3))
    assert (len(fake.requests), fake.most_running) == (40, 3)
    assert len(fake.peers) <= 4


def test_a_stop_aborts_the_request(fake, connect):
    fake.pause = 0.002
    with connect() as llm:
        llm.generate(Request(REQUEST.prompt, REQUEST.params, max_tokens=4000))
        assert until(lambda: not fake.running)
    assert fake.tokens < 500


def test_ctrl_c_aborts_the_requests(fake, connect):
    fake.faults = ["hang"] * 2

    def interrupt():
        until(lambda: fake.running == 2)
        os.kill(os.getpid(), signal.SIGINT)

    with connect() as llm:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate([script("a")] * 2)
        signal.signal(signal.SIGINT, previous)
        assert until(lambda: not fake.running)


def test_the_api_key_is_used_and_never_shown(fake, connect, caplog, monkeypatch):
    fake.key, wrong = "right", "wrong-secret"
    caplog.set_level(logging.DEBUG)
    with pytest.raises(EngineError, match="401") as caught:
        connect(api_key=wrong)
    assert wrong not in "".join(traceback.format_exception(caught.value)) + caplog.text
    monkeypatch.setenv("ENDSTOP_API_KEY", "right")
    with connect() as llm:
        assert "right" not in repr(vars(llm.backend.connection))


def test_extra_may_not_restate_a_setting_in_the_engines_spelling(connect):
    with connect() as llm:
        [error] = llm.generate(
            script("a"), extra={"structured_outputs": {}}, return_exceptions=True
        )
    assert isinstance(error, SettingError)


def test_a_server_of_another_kind_or_none(fake, probe_checkpoint):
    with pytest.raises(EngineError, match="404"):
        LLM(probe_checkpoint, "llamacpp", fake.url)
    fake.kill()
    with pytest.raises(EngineUnavailableError, match="cannot be reached"):
        LLM(probe_checkpoint, "vllm", fake.url)


@pytest.mark.parametrize(
    ("backend", "url", "message"),
    [
        ("vllm", None, "cannot import vllm"),
        ("dynamo", None, "needs the url"),
        ("megatron", None, "running engine"),
        ("sglang", "ftp://127.0.0.1", "http://host:port"),
        ("sglang", "http://user:secret@127.0.0.1", "api_key"),
    ],
)
def test_paths_that_are_not_there(probe_checkpoint, backend, url, message):
    with pytest.raises((EngineError, SettingError), match=message):
        LLM(probe_checkpoint, backend, url)


def test_an_async_llm_serves_one_event_loop_after_another(fake, probe_checkpoint):
    llm = AsyncLLM(probe_checkpoint, "vllm", fake.url, max_concurrency=2)
    for _ in range(2):
        done = asyncio.run(llm.generate([script("hi")] * 6, max_tokens=2))
        assert [each.text for each in done] == ["hi"] * 6
    asyncio.run(llm.close())


def test_more_requests_at_once_than_the_soft_limit_on_open_files(fake, connect):
    before, fake.pause = resource.getrlimit(resource.RLIMIT_NOFILE), 0.2
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        with connect(max_retries=0) as llm:
            assert len(llm.generate([script("a")] * 300, max_tokens=2)) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
