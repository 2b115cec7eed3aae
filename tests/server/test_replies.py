"""The server's layer of settings, and the fields of its replies."""

import json
import warnings
from contextlib import contextmanager

import pytest
from starlette.testclient import TestClient

from endstop import LLM, AsyncLLM, RefusedError, Request, SamplingParams
from endstop.contract import layers
from endstop.contract.params import NEUTRAL
from endstop.contract.sample import Chunk
from endstop.server.app import Limits, create_app
from endstop.server.render import Policy, Renderer
from tests.engines.behaviours import script
from tests.support.fake_vllm import FakeVllm, serving
from tests.support.scripted import ScriptedBackend
from tests.support.served import Served, served

pytestmark = pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
CHANGED = {
    "n": 2,
    "min_tokens": 1,
    "temperature": 0.5,
    "greedy": True,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.1,
    "repetition_penalty": 2,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "logit_bias": {1: 1},
    "bad_words": ["a"],
    "ignore_eos": True,
    "logprobs_mode": "tempered",
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "beam_width": 2,
    "length_penalty": 2,
    "extra": {"a": 1},
    "cache_salt": "a",
}
DEFAULTS = NEUTRAL | {"top_k": 0, "logit_bias": {}, "extra": {}, "cache_salt": ""}


class Recording(ScriptedBackend):
    """Keeps each job, and gives each token and the prompt's the top logprobs `top`."""

    def __init__(self, script, top=()):
        super().__init__(script)
        self.jobs, self.top = [], dict(top)

    async def generate(self, job):
        self.jobs.append(job)
        scored = len(job.sample.prompt_token_ids) - 1
        for token in self.script:
            yield Chunk([token], [-9.0], [self.top], [-9.0] * scored, [self.top] * scored)


class InProcess(Served):
    def __init__(self, client):
        self.client = client

    def send(self, route, body=None, headers=None):
        reply = self.client.request("GET" if body is None else "POST", route, json=body)
        events = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")]
        is_json = "json" in reply.headers["content-type"]
        return reply.status_code, reply.json() if is_json else list(
            map(json.loads, events)
        ) or reply.text


@contextmanager
def in_process(checkpoint, backend, **config):
    params = SamplingParams(**config)
    llm, renderer = (
        AsyncLLM(checkpoint, backend, params=params),
        Renderer(checkpoint, 256, Policy(params)),
    )
    with TestClient(create_app(renderer, llm, "model", Limits())) as client:
        yield InProcess(client)


@pytest.mark.parametrize("name", CHANGED)
def test_a_request_sets_a_value_back_to_its_default(byte_checkpoint, name):
    backend, own = Recording(b"b"), {"max_tokens": 1, name: DEFAULTS[name]}
    with in_process(byte_checkpoint, backend, **{name: CHANGED[name]}) as server:
        replies = [
            server.post("/v1/completions", {"prompt": "a", **own}),
            server.post(
                "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], **own}
            ),
            server.post("/inference/v1/generate", {"token_ids": [1], "sampling_params": own}),
            server.in_three_calls(server, "/v1/completions", {"prompt": "a", **own}),
        ]
        assert [len(reply["choices"]) for reply in replies] == [1] * 4
        assert 'finish_reason="length"} 4.0' in server.send("/metrics")[1]
        server.post("/v1/completions", {"prompt": "a", "max_tokens": 1})
    given = [job.sample.params.model_dump(exclude={"stop_token_ids"}) for job in backend.jobs]
    assert given[:4] == [SamplingParams(max_tokens=1).model_dump(exclude={"stop_token_ids"})] * 4
    assert given[4:] != given[:1]


@pytest.mark.parametrize("off", [{"response_format": {"type": "text"}}, {"structured_outputs": {}}])
def test_a_request_turns_off_the_configs_constraint(byte_checkpoint, off):
    backend = Recording(b"b")
    with in_process(byte_checkpoint, backend, regex="b+", max_tokens=1) as server:
        for body in ({"prompt": "a"}, {"prompt": "a", **off}):
            server.post("/v1/completions", body)
            server.in_three_calls(server, "/v1/completions", body)
    assert [job.sample.params.regex for job in backend.jobs] == ["b+", "b+", None, None]


def test_a_client_inherits_no_sampling_from_the_servers_config(probe_folder, probe_checkpoint):
    flags = ["--n=2", "--beam-width=2", "--bad-words=a", "--regex=[X-Z]+", "--min-tokens=3"]
    with served(probe_folder, *flags) as server, LLM(probe_checkpoint, "vllm", server.url) as llm:
        [done] = llm.generate(script("a~"), logit_bias={ord("E"): 9}, max_tokens=2)
    assert done.text == "aE"


def test_the_server_resolves_and_renders_once(byte_checkpoint, monkeypatch):
    calls, resolve, render = [], layers.resolve, byte_checkpoint.render
    monkeypatch.setattr(layers, "resolve", lambda *a: calls.append("resolve") or resolve(*a))
    monkeypatch.setattr(
        type(byte_checkpoint), "render", lambda _, *a: calls.append("render") or render(*a)
    )
    with in_process(byte_checkpoint, Recording(b"b"), max_tokens=1) as server:
        server.post(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "n": 3}
        )
    assert calls == ["resolve", "render"]


def test_a_salt_reaches_the_backend_from_every_route(byte_checkpoint):
    backend, salt = Recording(b"b"), {"cache_salt": "step 3"}
    with in_process(byte_checkpoint, backend, max_tokens=1) as server:
        server.post("/v1/completions", {"prompt": "a", **salt})
        server.post("/inference/v1/generate", {"token_ids": [1], **salt})
        chat = {"messages": [{"role": "user", "content": "a"}], **salt}
        assert server.post("/v1/chat/completions/render", chat)["cache_salt"] == "step 3"
        reply = server.in_three_calls(server, "/v1/chat/completions", chat)
    assert [job.sample.model_input.cache_salt for job in backend.jobs] == ["step 3"] * 3
    assert reply["choices"][0]["approximate"] == ["cache_salt"]


def test_a_client_of_the_server_learns_what_is_approximate(probe_folder, probe_checkpoint):
    flags = [
        "--backend=vllm",
        "--option=engine_logprobs_mode=raw",
        "--n=2",
        '--logit-bias={"1": 9}',
    ]
    exact = {"max_tokens": 900, "stop": [*"wxyz", "c"]}  # the client cuts this stream off
    inexact = {"logprobs": 0, "logprobs_mode": "processed", "top_p": 0.5, "min_p": 0.1}
    requests = [Request(script("abc"), **own | inexact) for own in (exact, {"max_tokens": 2})]
    with (
        serving(FakeVllm()) as fake,
        served(probe_folder, *flags, "--url", fake.url, without_torch=True) as server,
    ):
        fake.pause = 0.005
        with (
            LLM(probe_checkpoint, "vllm", server.url) as llm,
            warnings.catch_warnings(record=True) as seen,
        ):
            warnings.simplefilter("always")
            for done in llm.generate(requests):
                assert (done.text, done.logprobs_mode) == ("ab", "raw")
                assert sorted(done.approximate) == ["logprobs_mode", "min_p"]
            assert sum("is approximate" in str(each.message) for each in seen) == 2
        with LLM(probe_checkpoint, "vllm", server.url, strict=True) as llm:
            assert set(map(type, llm.generate(requests, return_exceptions=True))) == {RefusedError}
            with pytest.raises(RefusedError, match="turn strict off"):
                next(llm.stream(requests[0]))
            assert llm.generate(script("abc"), **exact)[0].approximate == []
    assert not any("logit_bias" in request["sampling_params"] for request in fake.requests)


def offsets_and_text(server, body):
    """The same whole, streamed, and by render, generate and derender."""
    results = []
    for stream in (False, True):
        asked = body | {"logprobs": 0, "stream": stream}
        for reply in (
            server.post("/v1/completions", asked),
            server.in_three_calls(server, "/v1/completions", asked),
        ):
            choices = [each["choices"][0] for each in (reply if stream else [reply])]
            offsets = [offset for each in choices for offset in each["logprobs"]["text_offset"]]
            results.append((offsets, "".join(each["text"] for each in choices)))
    assert results == results[:1] * 4
    return results[0]


@pytest.mark.parametrize(
    ("tokens", "settings", "offsets", "text"),
    [
        ([*"a界b".encode()], {}, [0, 1, 1, 1, 2], "a界b"),
        ([*b"a\xe7x\xffy"], {}, [0, 1, 2, 3, 4], "a\ufffdx\ufffdy"),
        ([97, 257, 98], {}, [0, 1, 1], "ab"),
        ([97, 257, 98], {"skip_special_tokens": False}, [0, 1, 9], "a<|tool|>b"),
        ([*"é!".encode()], {"echo": True, "prompt": "日:"}, [0, 0, 0, 1, 2, 2, 3], "日:é!"),
        ([98], {"echo": True, "prompt": [257, 97, 0xE7]}, [0, 8, 9, 10], "<|tool|>a\ufffdb"),
    ],
)
def test_text_offset_indexes_the_text(byte_checkpoint, tokens, settings, offsets, text):
    with in_process(byte_checkpoint, Recording(tokens), max_tokens=len(tokens)) as server:
        assert offsets_and_text(server, {"prompt": "x"} | settings) == (offsets, text)


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize(
    ("settings", "offsets"),
    [({}, [0, 0, 3, 4, 4, 4, 5, 9]), ({"add_special_tokens": False}, [0, 3, 4, 4, 4, 5, 9])],
)
def test_text_offset_after_a_bos_and_an_added_space(
    llama_style, monkeypatch, is_fast, settings, offsets
):
    monkeypatch.setattr(type(llama_style.tokenizer), "is_fast", is_fast)
    with in_process(llama_style, Recording(llama_style.encode("the")), max_tokens=1) as server:
        body = {"prompt": "the 界 the", "echo": True} | settings
        assert offsets_and_text(server, body) == (offsets, "the 界 the the")


def test_of_two_tokens_with_one_text_the_likelier_is_shown(llama_style):
    letter, byte = llama_style.tokenizer.convert_tokens_to_ids(["a", "<0x61>"])
    with in_process(
        llama_style, Recording([byte], {letter: -0.1, byte: -9.0}), max_tokens=1
    ) as server:
        reply = server.post("/v1/completions", {"prompt": [1, byte], "echo": True, "logprobs": 2})
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [None, {"a": -0.1}, {"a": -0.1}]
    assert logprobs["token_logprobs"] == [None, -9.0, -9.0]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "ab"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
def test_continuous_usage_counts_each_choice_on_every_chunk(byte_checkpoint, route, body):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = body | {"n": 2, "max_tokens": 3, "stream": True, "stream_options": options}
    with in_process(byte_checkpoint, ScriptedBackend(b"abc")) as server:
        for *chunks, total in (
            server.post(route, body),
            server.in_three_calls(server, route, body),
        ):
            counts = sorted(
                (each["choices"][0]["index"], each["usage"]["completion_tokens"]) for each in chunks
            )
            assert counts == [(index, count) for index in (0, 1) for count in (1, 2, 3)]
            assert {each["usage"]["prompt_tokens"] for each in chunks} == {
                total["usage"]["prompt_tokens"]
            }
            assert (total["choices"], total["usage"]["completion_tokens"]) == ([], 6)
