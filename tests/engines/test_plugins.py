"""Endstop's sampler inside real vLLM and SGLang."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from endstop import LLM, Request, SamplingError
from endstop.backends.outside.plugin_wire import ORDER_KEY
from testbed.launch import serve
from tests.engines.behaviours import crowded_differences
from tests.engines.test_smol import REASONING
from tests.support import models
from tests.support.replay import check_kept_sets
from tests.support.served import Served
from tests.support.varied import differences, varied_requests

ENGINES = ["vllm", "sglang"]
STORY = Request(
    "Once upon a time", seed=5, top_p=0.9, presence_penalty=1, max_tokens=20, logprobs=0
)


@pytest.mark.parametrize("engine", ENGINES)
def test_check_finds_nothing_approximate(engine, endstop, probe_folder, tmp_path):
    with serve(engine, probe_folder, log=tmp_path / "log", plugin=True) as url:
        report = json.loads(endstop("check", probe_folder, "--url", url, "--json").out)
        with LLM(probe_folder, engine, url) as llm:
            assert crowded_differences(llm) == []
    assert {case["endstop"]["status"] for case in report["cases"]} == {"same"}
    # Other clients get the engine as it is.
    own = {case["name"]: case["engine"]["status"] for case in report["cases"]}
    assert own["top_p before min_p" if engine == "vllm" else "top_k before top_p"] == "differs"


@pytest.fixture(scope="module", params=ENGINES)
def inside(request, tmp_path_factory):
    log, folder = tmp_path_factory.mktemp(request.param) / "log", models.smol_folder()
    with (
        serve(request.param, folder, log=log, plugin=True) as url,
        LLM(folder, request.param, url, strict=True) as llm,
    ):
        yield SimpleNamespace(engine=request.param, server=Served(url), llm=llm)


@pytest.mark.filterwarnings("ignore::endstop.ChatWarning")
def test_seeded_samples_equal_the_embedded_engines(inside, smol):
    """`python -m benchmarks.plugins` does this for 200."""
    requests = varied_requests(30)
    requests += [Request(r.prompt, r.params, seed=1, logprobs=0, max_tokens=20) for r in REASONING]
    both = smol.generate(requests), inside.llm.generate(requests)
    near_ties, error = differences(models.smol_folder(), smol.checkpoint, *both)
    assert near_ties in ([], [True])
    assert error < 1e-3


def test_a_sample_moves_between_engines_unchanged(inside, smol):
    [whole] = smol.generate(STORY)
    for first, second in [(smol, inside.llm), (inside.llm, smol), (inside.llm, inside.llm)]:
        stream = first.stream(STORY)
        next(stream), next(stream)
        [aborted] = stream.close()
        resumed = second.resume(aborted)
        assert (resumed.token_ids, resumed.seed) == (whole.token_ids, 5)


def test_kept_sets_for_top_p_alone_survive_a_stop_that_only_endstop_sees(inside):
    settings = {"top_p": 0.9, "seed": 0, "min_tokens": 6, "stop": [" the", "e"], "max_tokens": 30}
    [done] = inside.llm.generate(
        "Once upon a time", return_kept_sets=True, logprobs=0, logprobs_mode="processed", **settings
    )
    assert done.finish_reason == "stop"
    check_kept_sets(models.plain_model(models.smol_folder()), done)


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_scores_equal_the_embedded_engines(inside, smol, mode):
    requests = [Request("1, 2,", top_k=5, bad_words=["4"]), Request("1, 2,", regex="[ ,0-9]+")]
    settings = {"temperature": 0.6, "logprobs_mode": mode, "frequency_penalty": 0.5}
    ours, theirs = (e.score(requests, [" 3, 4, 9"] * 2, **settings) for e in (smol, inside.llm))
    for one, other in zip(ours, theirs, strict=True):
        assert other.logprobs == pytest.approx(one.logprobs, abs=1e-3)
    if mode != "raw":
        with pytest.raises(SamplingError, match="does not allow"):
            inside.llm.score(requests[1], " 3 x", **settings)


def raw(inside, order=None, **params):
    """The status and the reply of a request from another client."""
    if inside.engine == "vllm":
        params |= {"max_tokens": 8} | ({"extra_args": {ORDER_KEY: order}} if order else {})
        body = {"token_ids": [504, 3575], "sampling_params": params | {"seed": 1, "logprobs": 0}}
        status, reply = inside.server.send("/inference/v1/generate", body)
        return status, reply["choices"][0] if status == 200 else reply
    params |= {"max_new_tokens": 8} | ({"custom_params": {ORDER_KEY: order}} if order else {})
    body = {"input_ids": [504, 3575], "sampling_params": params | {"sampling_seed": 1}}
    status, reply = inside.server.send("/generate", body | {"return_sampling_mask": True})
    if status != 200:
        return status, reply
    return status, [reply["output_ids"], reply["meta_info"]["output_token_sampling_mask"]]


def test_other_clients_and_bad_orders_in_the_same_batch(inside):
    def tokens_and_masks(status, reply):
        return (
            [reply["token_ids"], reply.get("sampling_mask")] if inside.engine == "vllm" else reply
        )

    alone = tokens_and_masks(*raw(inside, top_k=5))
    long = Request(STORY.prompt, STORY.params, max_tokens=40, ignore_eos=True)
    [expected] = inside.llm.generate(long)
    stream = inside.llm.stream(long)
    next(stream)
    bad = ["{", json.dumps({"protocol": 1, "settings": {"logit_bias": {"99999": 1}}})]
    past_the_prompt = json.dumps({"protocol": 1, "settings": {}, "resumed": 99})
    with ThreadPoolExecutor() as pool:
        crowded = pool.submit(raw, inside, top_k=5)
        replies = list(pool.map(lambda order: raw(inside, order, top_k=1), [*bad, past_the_prompt]))
    assert [status for status, _ in replies] == [400, 400, 200]
    assert tokens_and_masks(*replies[2])[1][0][:2] == [-1, -3]  # the record of a failure
    assert tokens_and_masks(*crowded.result()) == alone
    assert [*stream][-1].completion.token_ids == expected.token_ids


def test_a_replica_killed_in_mid_stream_changes_no_sample(tiny, tmp_path):
    folder = models.save_tiny(tmp_path / "model", "llama", max_position_embeddings=2048)
    settings = {"max_tokens": 200, "ignore_eos": True, "top_p": 0.9, "presence_penalty": 0.5}
    requests = [Request([number] * 9, seed=number, **settings) for number in range(8)]
    with ExitStack() as stack:
        processes = []
        urls = [
            stack.enter_context(
                serve("sglang", folder, None, [], tmp_path / "log", processes, True)
            )
            for _ in range(2)
        ]
        llm = stack.enter_context(LLM(folder, "sglang", urls))
        stream, deltas = llm.stream(requests), []
        while len({delta.request_index for delta in deltas}) < len(requests):
            deltas.append(next(stream))
        assert llm.backend._replicas[0].load == 4
        os.killpg(processes[0].pid, signal.SIGKILL)
        done = {d.request_index: d.completion for d in [*deltas, *stream] if d.completion}
    for expected in tiny.generate(requests):
        got = done[expected.request_index]
        assert (got.token_ids, got.seed) == (expected.token_ids, expected.seed)


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", ["--return-sampling-mask", "--logprobs-mode", "processed_logprobs"]),
        ("sglang", ["--speculative-algorithm", "NGRAM"]),
    ],
)
def test_a_feature_that_it_cannot_run_with_stops_the_engine(engine, flags, probe_folder, tmp_path):
    with (
        pytest.raises(RuntimeError, match="plug-in cannot run with"),
        serve(engine, probe_folder, None, flags, tmp_path / "log", plugin=True),
    ):
        pass
