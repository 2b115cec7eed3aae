"""The whole engine with the GPU's kernels, against a plain forward pass on the CPU in float32."""

import random

import pytest
import torch

from endstop import LLM, Request
from endstop.engine import drafts, engine, runner_choice
from endstop.engine.cuda_attention import TritonAttention
from tests.gpu.device import DEVICE, ON_GPU, waits_in
from tests.support import models

SETTINGS = {"max_tokens": 24 if ON_GPU else 4, "ignore_eos": True, "logprobs": 0, "seed": 0}
# Rounding would change which experts are chosen, so these use all of them, or have none.
NO_ROUTING = {
    "gpt_oss": {"num_experts_per_tok": 4},
    "deepseek_v3": {"first_k_dense_replace": 2},
}


@pytest.fixture(autouse=True)
def gpu_kernels_on_the_cpu(monkeypatch, kernels):
    if ON_GPU:
        return
    monkeypatch.setattr(runner_choice, "use_cpu_kernels", runner_choice._use_gpu_attention)
    for module in (engine, drafts):
        monkeypatch.setattr(module, "kernels_for", lambda device: kernels)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("llama"), "llama")


def llm_for(folder, dtype="float32", **options):
    # With "packed", a kernel that fails at load raises its error.
    options = {"runner": "packed", "max_model_len": 256, "max_batch_tokens": 20} | options
    llm = LLM(folder, device=DEVICE, dtype=dtype, params=SETTINGS, **options)
    assert engine_of(llm).runner.attention is TritonAttention
    return llm


def engine_of(llm):
    return llm.backend.thread.engine


def prompt_of(length):
    return random.Random(length).choices(range(256), k=length)


def plain_scores(model, done):
    """Of each token but the prompt's first."""
    token_ids = done.prompt_token_ids + done.token_ids
    rows = models.plain_logprobs(model, token_ids)[:-1]
    return rows[range(len(rows)), token_ids[1:]].float()


def assert_sampled_by(model, done):
    expected = plain_scores(model, done)[-SETTINGS["max_tokens"] :]
    assert done.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt_oss", "gpt2", "deepseek_v3"])
def test_logprobs_equal_a_plain_forwards(architecture, dtype, tmp_path):
    models.save_tiny(tmp_path, architecture, **NO_ROUTING.get(architecture, {}))
    # Past the window, a page and a chunk.
    prompts = [prompt_of(length) for length in ((1, 18, 45, 200) if ON_GPU else (1, 27))]
    with llm_for(tmp_path, dtype) as llm:
        done = llm.generate(prompts, top_k=50, top_p=0.9, prompt_logprobs=0)
    found = torch.tensor([x for each in done for x in each.prompt_logprobs + each.logprobs])
    plain = models.plain_model(tmp_path)
    expected = torch.cat([plain_scores(plain, each) for each in done])
    if dtype == "float32":
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    else:
        rounded = torch.cat([plain_scores(plain.bfloat16(), each) for each in done])
        assert (found - expected).abs().mean() <= 2 * (rounded - expected).abs().mean()


def test_a_prefix_hit_computes_only_the_rest(llama):
    with llm_for(llama) as llm:
        llm.generate([prompt_of(35)], max_tokens=1)
        before = engine_of(llm).scheduler.computed_tokens
        done = llm.generate([prompt_of(35)], n=2)
        computed = engine_of(llm).scheduler.computed_tokens - before
    assert computed == 2 * (35 - 32 + SETTINGS["max_tokens"] - 1)
    for each in done:
        assert_sampled_by(models.plain_model(llama), each)


def test_drafts_save_steps_and_change_no_token(llama):
    with llm_for(llama, draft=llama) as llm:
        [done] = llm.generate([prompt_of(14)], greedy=True)
        assert engine_of(llm).steps < SETTINGS["max_tokens"]
    plain = models.plain_model(llama)
    rows = models.plain_logprobs(plain, done.prompt_token_ids + done.token_ids)
    assert done.token_ids == rows[13:-1].argmax(1).tolist()
    assert_sampled_by(plain, done)


def test_an_adapter_and_the_base_model_in_one_batch(llama, tmp_path):
    pytest.importorskip("peft")
    from tests.support.loras import peft_model, save_lora

    folder = save_lora(tmp_path, llama, seed=1)
    with llm_for(llama) as llm:
        llm.load_lora("adapter", folder)
        done = llm.generate([Request(prompt_of(18), lora=name) for name in ("adapter", None)])
    for each, adapter in zip(done, (folder, None), strict=True):
        assert_sampled_by(peft_model(llama, adapter), each)


@pytest.mark.parametrize("top_count", [0, 2])
def test_prompt_logprobs_do_not_wait_for_each_token(llama, top_count):
    with llm_for(llama, max_batch_tokens=64) as llm:

        def waits(length):
            settings = {"max_tokens": 1, "prompt_logprobs": top_count}
            return waits_in(lambda: llm.generate([prompt_of(length)], **settings))

        waits(3)  # tables are uploaded at first use
        assert 0 < waits(5) == waits(20)
