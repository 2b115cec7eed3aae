"""Logprobs are compared with `==`: however a token is computed, they are the same bits."""

import random

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from endstop import LLM, Request
from tests.support import loras, models

# Widths that are no multiple of a vector's length leave torch's kernels a remainder.
ODD = {"hidden_size": 40, "intermediate_size": 52, "head_dim": 20}
FUSED = ["llama", "qwen2", "qwen3", "mistral"]
CASES = {
    **{name: (name, {"head_dim": 24}, {}) for name in FUSED},
    "llama, unfused": ("llama", ODD, {}),
    "llama in bfloat16": ("llama", ODD, {"dtype": "bfloat16"}),
    "gemma2": ("gemma2", ODD | {"final_logit_softcapping": 5.0}, {}),
    "gemma3": ("gemma3_text", ODD, {}),
    "phi3": ("phi3", {"intermediate_size": 52}, {}),
    "gpt2": ("gpt2", {"n_inner": 52}, {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 52}, {}),
    "opt": ("opt", {}, {}),
}


def random_requests(rng, count, longest, new_tokens):
    """With common beginnings, and with repeats for prompt lookup to draft from."""
    stem = rng.choices(range(30, 40), k=longest)
    return [
        Request(
            stem[: rng.randrange(longest)] + rng.choices(range(30, 40), k=rng.randint(1, 9)),
            seed=rng.randrange(2**32),
            max_tokens=rng.randint(new_tokens // 2, new_tokens),
            **rng.choice([{"greedy": True}, {"top_p": 0.9}, {"repetition_penalty": 1.2}]),
        )
        for _ in range(count)
    ]


def exactly(completions):
    return [(each.token_ids, each.logprobs, each.top_logprobs) for each in completions]


def check_invariance(model, requests, params=None, prepare=lambda llm: None, **options):
    params = {"logprobs": 2, "ignore_eos": True, **(params or {})}
    with LLM(model, params=params, **options) as llm:
        prepare(llm)
        assert llm.batch_invariant
        engine = llm.backend.thread.engine
        alone = [llm.generate(each, cache_salt=str(n))[0] for n, each in enumerate(requests)]
        for _ in ("together", "from the prefix cache"):
            assert exactly(llm.generate(requests)) == exactly(alone)
        assert exactly(llm.score(alone)) == exactly(alone)
        texts = [each.prompt_token_ids + each.token_ids for each in alone]
        prefilled = llm.generate(texts, max_tokens=1, prompt_logprobs=2)
        for done, whole in zip(alone, prefilled, strict=True):
            assert whole.prompt_logprobs[-len(done.token_ids) :] == done.logprobs
            assert whole.prompt_top_logprobs[-len(done.token_ids) :] == done.top_logprobs
        [beam] = llm.generate(requests[0].prompt, beam_width=2, max_tokens=3)
        assert llm.score(beam)[0].logprobs == beam.logprobs
        longest, is_fused = max(map(len, texts)) + 1, engine.runner.fused is not None
        tight = {"kv_cache_bytes": engine.runner.bytes_per_token * (longest + 16)}

    tight |= {"max_model_len": longest, "max_batch_tokens": 13, "draft": "lookup"}
    with LLM(model, params=params, **tight, **options) as llm:
        prepare(llm)
        assert exactly(llm.generate(requests)) == exactly(alone)
        assert llm.backend.thread.engine.scheduler.preemptions
    return is_fused


@pytest.mark.filterwarnings("error:.*batch-invariant")
@pytest.mark.parametrize("case", CASES)
def test_on_tiny_models(case, tmp_path):
    architecture, changes, options = CASES[case]
    folder = models.save_tiny(tmp_path, architecture, **changes)
    requests = random_requests(random.Random(case), 6, 70, 40)
    assert check_invariance(folder, requests, **options) == (case in FUSED)


def test_on_smollm2():
    assert check_invariance(models.smol_folder(), random_requests(random.Random(0), 4, 30, 24))


def test_on_smollm2_in_bfloat16():
    """Its 30 layers add up far more rounding than a tiny model's, which the trial must allow."""
    with LLM(models.smol_folder(), dtype="bfloat16") as llm:
        done = llm.generate("The days are Monday,", seed=0, max_tokens=8, logprobs=2)
        assert llm.batch_invariant
        assert exactly(llm.score(done)) == exactly(done)


def test_with_a_lora(tiny_folder, tmp_path):
    adapter = loras.save_lora(tmp_path, tiny_folder, seed=0)
    requests = random_requests(random.Random(2), 6, 70, 40)
    check_invariance(tiny_folder, requests, {"lora": "a"}, lambda llm: llm.load_lora("a", adapter))


def test_with_another_number_of_threads(tiny_folder, tiny):
    requests, before = random_requests(random.Random(3), 6, 70, 10), torch.get_num_threads()
    expected = exactly(tiny.generate(requests, logprobs=2))
    torch.set_num_threads(3)
    try:
        with LLM(tiny_folder) as llm:
            assert exactly(llm.generate(requests, logprobs=2)) == expected
    finally:
        torch.set_num_threads(before)


def test_with_a_draft_model(tiny_folder, tiny):
    requests, params = random_requests(random.Random(1), 6, 70, 40), {"logprobs": 2}
    with LLM(tiny_folder, draft=tiny_folder) as drafting:
        drafted = drafting.generate(requests, **params)
        assert drafting.backend.thread.engine.steps < max(len(e.token_ids) for e in drafted)
    assert exactly(drafted) == exactly(tiny.generate(requests, **params))


def test_a_layer_that_is_not_invariant_gets_a_warning(tmp_path, monkeypatch):
    plain = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: plain(mlp, x) * (1 + 1e-6 * x.shape[1]))
    with pytest.warns(UserWarning, match="not batch-invariant"):
        llm = LLM(models.save_tiny(tmp_path, "llama", **ODD))
    with llm:
        assert not llm.batch_invariant


@pytest.mark.filterwarnings("error:.*batch-invariant")
@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen3_moe", {}), ("llama", {"runner": "native"}), ("llama", {"dtype": "float16"})],
)
def test_it_is_not_claimed_elsewhere(architecture, options, tmp_path):
    with LLM(models.save_tiny(tmp_path, architecture), **options) as llm:
        assert not llm.batch_invariant


def test_a_fused_pass_that_differs_from_the_models_is_not_used(tiny_folder, monkeypatch):
    plain = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: plain(mlp, x) * 2)
    with pytest.warns(UserWarning, match="fused forward pass does not work"):
        llm = LLM(tiny_folder)
    with llm:
        [done] = llm.generate([[1, 2, 3]], greedy=True, max_tokens=1, logprobs=0)
    expected = models.plain_logprobs(models.plain_model(tiny_folder), [1, 2, 3])[-1].max()
    assert done.logprobs == pytest.approx([float(expected)], abs=1e-4)
