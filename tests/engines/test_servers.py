"""The contract on each engine's server, with the probe."""

import dataclasses
import itertools
import json
import os
import re
import shutil
import signal
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

from endstop import LLM, EngineError, RefusedError, Request
from endstop.diagnose.case import Staged
from endstop.diagnose.cases import CASES
from endstop.diagnose.probe import Probe
from endstop.diagnose.suite import run_suite
from testbed.launch import serve
from tests.engines.behaviours import (
    check_cache_salt,
    check_failed_update,
    check_pause,
    check_pause_and_update,
    check_weight_updates,
    crowded_differences,
    pusher,
    script,
    tokens_wasted_on_a_hidden_stop,
)
from tests.engines.declared import DECLARED, surprises
from tests.support.openai_llm import OpenAiLLM
from tests.support.served import Served, served

# name: engine, its arguments, the declared exceptions
SERVERS = {
    "vllm": ("vllm", ["--enable-scale-out"], "vllm"),
    # The testbed's VLLM_SERVER_DEV_MODE would turn the token route on.
    "vllm-completions": ("vllm", ["--api-key", "sesame", "--no-enable-scale-out"], "vllm"),
    "vllm-tokens-only": ("vllm", ["--tokens-only"], "vllm"),
    "sglang": ("sglang", ["--enable-metrics", "--admin-api-key", "sesame"], "sglang"),
    "dynamo": ("dynamo", [], "dynamo"),
    "llamacpp": ("llamacpp", ["--metrics"], "llamacpp"),
    "trtllm": ("trtllm", ["guided_decoding_backend=xgrammar"], "trtllm-serve"),
    "megatron": ("megatron", [], "megatron"),
    "megatron-0.19": ("megatron-0.19", [], "megatron-0.19"),
}
TOKEN_COUNTER = re.compile(r"^\w+:(?:generation_tokens|tokens_predicted)_total\S* (\S+)$", re.M)
CACHE_COUNTER = re.compile(r"^\w+:(?:prefix_cache_hits|cached_tokens)_total\S* (\S+)$", re.M)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, probe_folder, tmp_path_factory):
    engine, arguments, declared = SERVERS[request.param]
    log = tmp_path_factory.mktemp(request.param) / "log"
    with ExitStack() as stack:
        worker = None
        if engine == "dynamo":
            worker = stack.enter_context(
                serve("sglang", probe_folder, None, ["--enable-metrics"], log)
            )
        url = stack.enter_context(
            serve(engine, probe_folder, None, [worker] if worker else arguments, log)
        )
        backend = engine.removesuffix("-0.19")
        llm = stack.enter_context(LLM(probe_folder, backend, url, api_key="sesame", max_retries=1))
        yield SimpleNamespace(
            name=request.param,
            backend=backend,
            url=url,
            llm=llm,
            metrics=f"{worker or url}/metrics",
            declared=DECLARED[declared],
        )


def test_the_suite(server):
    assert surprises(run_suite(server.llm), server.declared) == []


def test_the_suite_in_one_batch(server):
    assert crowded_differences(server.llm) == []


def test_the_engine_stops_after_a_stop_that_only_endstop_sees(server):
    if server.backend in ("megatron", "trtllm"):
        pytest.skip("not a live engine; the in-process tests count its steps")

    assert tokens_wasted_on_a_hidden_stop(server.llm, lambda: metric(server, TOKEN_COUNTER)) < 400


def metric(server, pattern):
    with urllib.request.urlopen(server.metrics) as reply:
        return sum(map(float, pattern.findall(reply.read().decode())))


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
def test_a_salt_splits_the_prefix_cache_or_is_approximate(server):
    if server.backend in ("vllm", "sglang", "dynamo"):
        check_cache_salt(server.llm, lambda: metric(server, CACHE_COUNTER))
    else:
        [done] = server.llm.generate(script("hi"), max_tokens=2, cache_salt="a")
        assert (done.text, done.approximate) == ("hi", ["cache_salt"])


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
@pytest.mark.parametrize("settings", [{}, {"regex": "a(AB|A-)+"}, {"presence_penalty": 1.0}])
def test_a_resumed_completion_equals_the_whole_or_is_refused(server, settings):
    request = Request(script("a~~~~"), greedy=True, max_tokens=9, **settings)
    [whole] = server.llm.generate(request, return_exceptions=True)
    if isinstance(whole, Exception):
        assert "megatron backend refuses" in str(whole)
        return
    fields = whole.to_dict() | {
        "token_ids": whole.token_ids[:2],
        "finish_reason": "abort",
        "extra": {},
    }
    aborted = type(whole)(**fields, params=whole.params)
    if server.backend == "dynamo" and "presence_penalty" in settings:
        with pytest.raises(ValueError, match="refuses presence_penalty"):
            server.llm.resume(aborted)
    else:
        assert dataclasses.replace(server.llm.resume(aborted), extra=whole.extra) == whole


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
def test_raw_logprobs_under_a_grammar_are_the_models_own_or_declared(server, probe_folder):
    request = Request(script("abc"), regex="[x-z]{3}", greedy=True, logprobs=0, max_tokens=4)
    [done] = server.llm.generate(request, return_exceptions=True)
    if isinstance(done, RefusedError):
        pytest.skip(str(done))
    with LLM(probe_folder) as embedded:
        [own] = embedded.score(done.prompt_token_ids, done.token_ids)
    # The end is left out: at -122, llama.cpp's float32 probability is 0.
    is_raw = done.logprobs[:3] == pytest.approx(own.logprobs[:3], abs=1e-3)
    assert is_raw or "logprobs_mode" in done.approximate


def test_no_limit_means_the_room_in_the_context(server):
    # Megatron's and TensorRT-LLM's servers do not tell theirs, and Dynamo does not know SGLang's.
    limit = {"max_model_len": 2040} if server.backend in ("megatron", "trtllm", "dynamo") else {}
    with LLM(server.llm.checkpoint, server.backend, server.url, api_key="sesame", **limit) as llm:
        [done] = llm.generate([97] * (llm.backend.context_length - 3), greedy=True)
        assert llm.backend.context_length >= 2040
    assert (done.text, done.finish_reason) == ("aaa", "length")


def test_another_tokenizer_is_noticed(server, byte_checkpoint):
    if server.name == "vllm-tokens-only":
        pytest.skip("it has no tokenizer")
    with pytest.raises(EngineError, match="tokenizer is not that of"):
        LLM(byte_checkpoint, server.backend, server.url, api_key="sesame")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_endstop_serve_with_live_engines(server, probe_folder, probe_checkpoint):
    """The openai client through Endstop to SGLang, and our render and derender around vLLM."""
    if server.name == "sglang":
        with served(probe_folder, "--backend=sglang", f"--url={server.url}") as ours:
            for asynchronous in (False, True):
                client = OpenAiLLM(probe_checkpoint, ours.url, asynchronous)
                assert surprises(run_suite(client), server.declared) == []
    elif server.name == "vllm":
        probe = Probe(probe_checkpoint)
        groups = ("stop strings", "min_tokens", "streaming", "split UTF-8")
        # Beyond four stops it refuses, and it bans EOS within min_tokens even under ignore_eos.
        cases = [c for c in CASES if c.group in groups and len(c.settings.get("stop", ())) <= 4]
        cases = [c for c in cases if not {"min_tokens", "ignore_eos"} <= c.settings.keys()]
        with served(probe_folder, "--render-only", without_torch=True) as ours:
            for staged, stream in itertools.product(
                [Staged(c, probe) for c in cases], (False, True)
            ):
                body = {"prompt": staged.prompt, **staged.settings, "logprobs": 0, "stream": stream}
                reply = ours.in_three_calls(Served(server.url), "/v1/completions", body)
                choices = [each["choices"][0] for each in (reply if stream else [reply])]
                assert "".join(each["text"] for each in choices) == staged.expected.text
                [ending] = [
                    (c["finish_reason"], c["stop_reason"]) for c in choices if c["finish_reason"]
                ]
                assert ending == (staged.expected.finish_reason, staged.expected.stop_reason)
            check_reasoning_around_vllms_route(ours, Served(server.url), probe)
    else:
        pytest.skip("two engines are enough for this")


def check_reasoning_around_vllms_route(ours, vllm, probe):
    for staged in (Staged(c, probe) for c in CASES if c.group in ("reasoning", "repetition")):
        body = {"prompt": staged.prompt, **staged.settings, "return_token_ids": True}
        [choice] = ours.in_three_calls(vllm, "/v1/completions", body)["choices"]
        if held_back := staged.settings.keys() & {"regex", "thinking_budget"}:
            assert held_back <= set(choice["approximate"])
        else:
            assert (choice["token_ids"], choice["text"]) == (
                staged.expected.token_ids,
                staged.expected.text,
            )
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "temperature": 0}
    body |= {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    [choice] = ours.in_three_calls(vllm, "/v1/chat/completions", body)["choices"]
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}


FOUND_AS_IT_IS = {
    "sglang": {
        "a grammar ends on the tokenizer's EOS": "differs",
        "the earliest end beats list order": "differs",
        "a stop string inside it is ignored": "differs",
        "top_k 0": "refused",
        "top_k before top_p": "differs",
    },
    "vllm": {"a special token's text is a stop": "differs", "five stop strings": "refused"},
}


def test_check_finds_the_known_differences_and_harms_no_server(server, endstop, probe_folder):
    if server.name.startswith("vllm-"):
        pytest.skip("the same engine")
    done = endstop(
        "check", probe_folder, "--backend", server.backend, "--url", server.url, "--json"
    )
    if folder := os.environ.get("ENDSTOP_KEEP_REPORTS"):
        Path(folder, f"{server.name}.json").write_text(done.out)
    found = {case["name"]: case["engine"]["status"] for case in json.loads(done.out)["cases"]}
    assert FOUND_AS_IT_IS.get(server.name, {}).items() <= found.items()
    assert list(found.values()).count("same") > 10
    assert server.llm.generate(script("hi"), max_tokens=2)[0].text == "hi"


def test_a_replica_killed_in_mid_stream_costs_nothing(server, probe_folder, tmp_path):
    """Before any update, after which a fresh replica would be left out for its weights."""
    if server.name != "vllm":
        pytest.skip("one engine is enough for this")
    requests = [
        Request(script(f"{n}界xyz"), temperature=n % 2, max_tokens=150, logprobs=0)
        for n in range(8)
    ]
    whole = server.llm.generate(requests)
    with ExitStack() as stack:
        processes = []
        other = stack.enter_context(
            serve("vllm", probe_folder, None, [], tmp_path / "log", processes)
        )
        llm = stack.enter_context(LLM(probe_folder, "vllm", [server.url, other]))
        stream = llm.stream(requests)
        deltas = []
        while len({delta.request_index for delta in deltas}) < len(requests):
            deltas.append(next(stream))
        assert llm.backend._replicas[1].load == 4
        os.killpg(processes[0].pid, signal.SIGKILL)
        done = {d.request_index: d.completion for d in [*deltas, *stream] if d.completion}
    for expected in whole:
        got = done[expected.request_index]
        assert (got.token_ids, got.text) == (expected.token_ids, expected.text)
        assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_update_weights_from_a_folder(server, probe_folder):
    if server.backend in ("vllm", "sglang"):
        check_weight_updates(server.llm, probe_folder)
        check_failed_update(server.llm, probe_folder)
    else:
        with pytest.raises(ValueError, match="refuses these weights"):
            server.llm.update_weights(probe_folder)


def test_a_pause_and_a_declared_update(server, probe_folder):
    if server.backend not in ("vllm", "sglang"):
        pytest.skip("nothing can push weights to it")
    check_pause_and_update(server.llm, probe_folder, pusher(server.backend, server.url))


def test_a_paused_engine_is_waited_for(server):
    if server.name not in ("vllm", "vllm-tokens-only"):
        pytest.skip("the others hold a request while they are paused")

    def post(route):
        return lambda: urllib.request.urlopen(server.url + route, b"").close()

    check_pause(server.llm, post("/pause"), post("/resume"))


def test_an_engine_with_half_of_its_weights_serves_nothing(server, probe_folder, tmp_path):
    """Last, since vLLM cannot load any folder after this one."""
    if server.name != "vllm":
        pytest.skip("one engine is enough for this")
    weights = load_file(shutil.copytree(probe_folder, tmp_path / "w") / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"][:3]
    save_file(weights, tmp_path / "w/model.safetensors", {"format": "pt"})
    with pytest.raises(EngineError, match="Attempted to load weight"):
        server.llm.update_weights(tmp_path / "w")
    assert "no whole weights" in str(server.llm.generate([1], return_exceptions=True)[0])
