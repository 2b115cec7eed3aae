"""Kept sets and routed experts from real engines, on a tiny MoE model."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from endstop import LLM, Conversation, RefusedError, Request
from testbed import launch
from testbed.launch import GPU_RUNNER, OVERLAP, family_of, serve
from tests.support import models
from tests.support.replay import check_kept_sets, check_routed_experts, check_sequence
from tests.support.varied import differences, varied_requests

SHAPE = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 32, "num_experts": 8}
SHAPE |= {"max_position_embeddings": 2048}
ROUTED = "--enable-return-routed-experts"
KEPT = {"return_kept_sets": True, "logprobs": 0, "logprobs_mode": "processed", "seed": 0}
KEPT |= {"max_tokens": 40, "ignore_eos": True}
LETTERS = [chr(code) for code in range(33, 127)]  # more stop strings than an engine takes
REQUESTS = [Request("abc" * 9), Request("abc" * 9, stop=LETTERS, min_tokens=20)]
REQUESTS += [Request("<think>", thinking_budget=3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", **SHAPE)


def check_top_five(plain, done):
    rows = models.plain_logprobs(plain, done.prompt_token_ids + done.token_ids)
    best = rows[len(done.prompt_token_ids) - 1 : -1].topk(5).indices.sort().values.tolist()
    expected = [ids * counts for ids, counts in zip(best, done.loss_mask, strict=True)]
    assert done.kept_sets.split() == expected


@pytest.mark.parametrize(("engine", "flags"), [(GPU_RUNNER, []), ("sglang", [OVERLAP])])
def test_with_the_plugin_under_the_schedulers_that_gpus_use(engine, flags, folder, tmp_path):
    plain = models.plain_model(folder)
    with (
        serve(engine, folder, None, [ROUTED, *flags], tmp_path / "log", plugin=True) as url,
        LLM(folder, family_of(engine), url, strict=True) as llm,
        LLM(folder) as embedded,
    ):
        scoped = Request("<think>", KEPT, regex="a", constraint_scope="answer", max_tokens=3)
        both = (each.generate([*varied_requests(10), scoped]) for each in (embedded, llm))
        near_ties, error = differences(folder, llm.checkpoint, *both)
        assert (near_ties, error < 1e-3) == ([], True)
        done = llm.generate(REQUESTS, top_p=0.8, return_routed_experts=True, **KEPT)
        chat = Conversation(llm.checkpoint, "a")
        for text in ("bc", ""):
            settings = KEPT | {"max_tokens": 3, "routed_experts_start": 3 if not text else 0}
            request = chat.request(top_p=0.8, return_routed_experts=True, **settings)
            chat.extend(llm.generate(request)[0], text)
    assert (done[1].finish_reason, bool(done[2].inserted)) == ("stop", True)
    for each in done:
        check_kept_sets(plain, each)
        check_routed_experts(plain, each)
    lists = chat.token_ids, chat.loss_mask, chat.logprobs
    check_sequence(plain, *lists, chat.kept_sets, chat.routed_experts)


@pytest.mark.filterwarnings("ignore::endstop.ApproximateWarning")
def test_a_plain_sglangs_own(folder, tmp_path):
    plain = models.plain_model(folder)
    with (
        serve("sglang", folder, None, [ROUTED], tmp_path / "log") as url,
        LLM(folder, "sglang", url) as llm,
    ):
        done = llm.generate(REQUESTS, top_k=5, return_routed_experts=True, **KEPT)
        done += [[*llm.stream(REQUESTS[1], top_k=5, **KEPT)][-1].completion]
        [refusal] = llm.generate("a", top_p=0.8, return_exceptions=True, **KEPT)
        [score] = llm.score(done[0].prompt_token_ids, done[0].token_ids)
        with pytest.raises(RefusedError, match="only raw logprobs"):
            llm.score("a", "b", top_k=5, logprobs_mode="processed")
    assert "need a top_k" in str(refusal)
    assert score.logprobs == pytest.approx(done[0].logprobs, abs=1e-3)
    for each in done:
        check_top_five(plain, each)
    for each in done[:3]:
        check_routed_experts(plain, each)


@pytest.mark.parametrize("plugin", ["0", "1"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_in_process(engine, plugin, folder, tmp_path):
    settings = KEPT | {"top_k": 5, "return_routed_experts": engine == "sglang"}
    options = launch.SGLANG_OPTIONS | {"enable_return_routed_experts": True}
    if engine == "vllm":
        masks = {"return_sampling_mask": True, "params": {"logprobs_mode": "processed"}}
        options = launch.VLLM_OPTIONS | (masks if plugin == "0" else {})
    job = str(folder), engine, options | {"max_model_len": launch.CONTEXT}, REQUESTS, settings
    (file := tmp_path / "job").write_bytes(pickle.dumps(job))
    command = [launch.python_of(engine), Path(__file__).with_name("in_process_replay.py"), file]
    variables = launch.environment(engine, tmp_path) | {"ENDSTOP_PLUGIN": plugin}
    log = tmp_path / "log"
    with log.open("w") as output, launch.running(command, variables, output) as process:
        assert process.wait(900) == 0, log.read_text()[-6000:]
    plain = models.plain_model(folder)
    for each in pickle.loads(file.read_bytes()):
        check_top_five(plain, each)
        if engine == "sglang":
            check_routed_experts(plain, each)


def test_no_token_gets_the_experts_of_weights_that_did_not_make_it(folder, tmp_path):
    other = models.save_tiny(tmp_path / "other", "qwen3_moe", 1, **SHAPE)
    flags = [ROUTED, "--admin-api-key", "sesame"]
    with (
        serve("sglang", folder, None, flags, tmp_path / "log") as url,
        LLM(folder, "sglang", url, api_key="sesame") as llm,
    ):
        stream = llm.stream("hi", max_tokens=700, ignore_eos=True, return_routed_experts=True)
        while len(next(stream).token_ids) < 128:  # the next request is then a long one
            pass
        llm.update_weights(other, "new")
        done = [*stream][-1].completion
    assert [each["version"] for each in done.weight_versions] == ["default", "new"]
    whole, turn = done.prompt_token_ids + done.token_ids, done.weight_versions[1]["start"] + 1
    old, new = (models.plain_routed_experts(models.plain_model(f), whole) for f in (folder, other))
    rows = np.sort(done.routed_experts)
    is_old, is_unknown = ((rows[:turn] == each).all((1, 2)) for each in (old[:turn], -1))
    assert (is_old | is_unknown).all()
    assert is_old[:250].all()
    np.testing.assert_array_equal(rows[turn:], new[turn:-1])


def test_a_plain_vllms_own_masks(folder, tmp_path):
    flags = ["--return-sampling-mask", "--logprobs-mode", "processed_logprobs"]
    with (
        serve("vllm", folder, None, flags, tmp_path / "log") as url,
        LLM(folder, "vllm", url) as llm,
    ):
        done = llm.generate(REQUESTS, top_k=5, **KEPT) + llm.generate("a", top_p=0.8, **KEPT)
        assert len(llm.generate("a", greedy=True, max_tokens=2)[0].token_ids) == 2
        requests = [Request("a"), Request("a", top_k=5, return_routed_experts=True)]
        unfiltered, no_experts = llm.generate(requests, return_exceptions=True)
    assert "the whole vocabulary" in str(unfiltered)
    assert ROUTED in str(no_experts)
    for each in done:
        check_kept_sets(models.plain_model(folder), each)
