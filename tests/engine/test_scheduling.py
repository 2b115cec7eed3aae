import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import stats

from endstop import LLM, Request, SamplingError, SettingError
from tests.support import models

BYTES_PER_TOKEN = 2 * 2 * 2 * 8 * 4  # layers, key and value, heads, dim, float32


def mixed_requests():
    rng = random.Random(1)
    return [
        Request(
            [rng.randrange(256) for _ in range(rng.randint(1, 40))],
            seed=i,
            max_tokens=rng.randint(10, 40),
            logprobs=2,
            prompt_logprobs=rng.choice([None, 1]),
            **rng.choice([{"greedy": True}, {"top_k": 9}, {"regex": "[a-z]{30}"}]),
            **rng.choice([{}, {"frequency_penalty": 1}, {"stop": "e", "min_tokens": 4}]),
        )
        for i in range(12)
    ]


@pytest.mark.parametrize("runner", ["packed", "native"])
def test_chunking_and_preemption_change_nothing(tiny, byte_checkpoint, runner):
    alone = [tiny.generate(request)[0] for request in mixed_requests()]
    options = {"kv_cache_bytes": 112 * BYTES_PER_TOKEN, "max_batch_tokens": 13}
    with LLM(byte_checkpoint, runner=runner, max_model_len=96, **options) as llm:
        crowded = llm.generate(mixed_requests())
        assert llm.backend.thread.engine.scheduler.preemptions > 0
    for expected, actual in zip(alone, crowded, strict=True):
        assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text)
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert actual.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-4)


def test_a_short_request_overtakes_a_long_one(tiny):
    with tiny.stream("a", max_tokens=250, ignore_eos=True) as long:
        next(long)
        assert tiny.generate("b", max_tokens=2)[0].finish_reason
        assert long.close()[0].finish_reason == "abort"


def test_a_small_cache_lowers_the_context_and_says_so(byte_checkpoint):
    with pytest.warns(UserWarning, match="holds 32 tokens"):
        llm = LLM(byte_checkpoint, kv_cache_bytes=40 * BYTES_PER_TOKEN)
    with llm:
        assert [len(c.token_ids) for c in llm.generate(["ab", "c"], ignore_eos=True)] == [30, 31]
    with pytest.raises(SettingError, match="one page"):
        LLM(byte_checkpoint, kv_cache_bytes=10)


def test_nan_fails_its_own_request_and_no_other(tiny, tmp_path):
    models.save_tiny(tmp_path, "llama")
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][models.TOOL] = torch.nan
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    settings = {"greedy": True, "max_tokens": 20, "logit_bias": {models.TOOL: -100}}
    with LLM(tmp_path) as llm:
        for _ in range(2):  # the second time, on pages that have held NaN
            bad, good = llm.generate([[models.TOOL] * 30, "ab"], return_exceptions=True, **settings)
            assert isinstance(bad, SamplingError)
            assert good.token_ids == tiny.generate("ab", **settings)[0].token_ids


def test_the_samples_of_n_follow_the_model(tiny, tiny_folder):
    logprobs = models.plain_logprobs(models.plain_model(tiny_folder), [97])[0]
    top = (logprobs / 0.8).topk(6)
    done = tiny.generate([97], n=1024, seed=3, max_tokens=1, temperature=0.8, top_k=6)
    counts = Counter(completion.token_ids[0] for completion in done)
    observed = [counts[token] for token in top.indices.tolist()]
    assert stats.chisquare(observed, top.values.double().softmax(0) * 1024).pvalue > 1e-3


def test_bfloat16_stays_near_float32(tiny, byte_checkpoint):
    settings = {"max_tokens": 1, "prompt_logprobs": 0}
    with LLM(byte_checkpoint, dtype=torch.bfloat16) as llm:
        [rough] = llm.generate("some text to score", **settings)
    [exact] = tiny.generate("some text to score", **settings)
    assert rough.prompt_logprobs == pytest.approx(exact.prompt_logprobs, abs=0.2)
    assert rough.prompt_logprobs != exact.prompt_logprobs


def test_samples_and_later_turns_share_their_prefix(byte_checkpoint):
    prompt = list(range(64))
    with LLM(byte_checkpoint, params={"max_tokens": 17, "ignore_eos": True, "logprobs": 0}) as llm:
        scheduler = llm.backend.thread.engine.scheduler
        first = llm.generate(Request(prompt, n=8, seed=0))
        assert scheduler.computed_tokens == 64 + 7 + 8 * 16
        turn = Request(prompt + first[0].token_ids + [1, 2], seed=1)
        [later] = llm.generate(turn)
        assert scheduler.computed_tokens == 64 + 7 + 8 * 16 + 3 + 16
    with LLM(byte_checkpoint, params=llm.params, runner="native") as llm:
        unshared = llm.generate([Request(prompt, n=8, seed=0), turn])
    for ours, expected in zip([*first, later], unshared, strict=True):
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_bad_word_that_the_model_has_no_token_for_harms_nobody(tmp_path):
    with LLM(models.save_tiny(tmp_path, "llama", vocab_size=257)) as llm:
        plain, banning = llm.generate(
            ["hi", Request("hi", bad_words="<|tool|>")], greedy=True, max_tokens=5
        )
    assert plain.token_ids == banning.token_ids


def test_a_step_that_fails_in_the_sampler_does_not_stop_the_engine(tiny, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("no room")

    with monkeypatch.context() as patched:
        patched.setattr("endstop.engine.engine.sample_batch", out_of_memory)
        for settings in ({}, {"beam_width": 2}):
            [error] = tiny.generate("hi", max_tokens=2, return_exceptions=True, **settings)
            assert "OutOfMemoryError: no room" in str(error)
    assert len(tiny.generate("hi", max_tokens=2, ignore_eos=True)[0].token_ids) == 2
