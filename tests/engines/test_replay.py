"""Kept sets and routed experts from real engines, on a tiny MoE model."""

import pytest

from endstop import LLM, Conversation, RefusedError, Request
from testbed.launch import GPU_RUNNER, OVERLAP, family_of, serve
from tests.support import models
from tests.support.replay import check_kept_sets, check_routed_experts, check_sequence
from tests.support.varied import differences, varied_requests

ROUTED = "--enable-return-routed-experts"
KEPT = {"return_kept_sets": True, "logprobs": 0, "logprobs_mode": "processed", "seed": 0}
KEPT |= {"max_tokens": 40, "ignore_eos": True}
LETTERS = [chr(code) for code in range(33, 127)]  # more stop strings than an engine takes
REQUESTS = [Request("abc" * 9), Request("abc" * 9, stop=LETTERS, min_tokens=20)]
REQUESTS += [Request("<think>", thinking_budget=3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 32, "num_experts": 8}
    folder = tmp_path_factory.mktemp("moe")
    return models.save_tiny(folder, "qwen3_moe", max_position_embeddings=2048, **shape)


@pytest.mark.parametrize(("engine", "flags"), [(GPU_RUNNER, []), ("sglang", [OVERLAP])])
def test_with_the_plugin_under_the_schedulers_that_gpus_use(engine, flags, folder, tmp_path):
    plain = models.plain_model(folder)
    with (
        serve(engine, folder, None, [ROUTED, *flags], tmp_path / "log", plugin=True) as url,
        LLM(folder, family_of(engine), url, strict=True) as llm,
        LLM(folder) as embedded,
    ):
        both = (each.generate(varied_requests(10)) for each in (embedded, llm))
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
        rows = models.plain_logprobs(plain, each.prompt_token_ids + each.token_ids)
        best = rows[len(each.prompt_token_ids) - 1 : -1].topk(5).indices.sort().values.tolist()
        expected = [ids * counts for ids, counts in zip(best, each.loss_mask, strict=True)]
        assert each.kept_sets.split() == expected
    for each in done[:3]:
        check_routed_experts(plain, each)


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
