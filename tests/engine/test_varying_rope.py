"""Dynamic RoPE and LongRoPE, whose angles change once a sequence outgrows the trained context."""

import random
from dataclasses import replace

import pytest
import torch

from endstop import LLM, RefusedError
from tests.support import models

TRAINED = 24
DYNAMIC = {"rope_type": "dynamic", "factor": 6.0, "rope_theta": 100.0}
MODELS = {
    "dynamic": ("llama", {"max_position_embeddings": TRAINED, "rope_parameters": DYNAMIC}),
    "longrope": ("phi3:longrope", {}),
    "fused longrope": ("llama", {"rope_parameters": models.LONGROPE}),
}
GREEDY = {"greedy": True, "max_tokens": 24, "ignore_eos": True, "logprobs": 0}


def save(folder, kind):
    architecture, config = MODELS[kind]
    return models.save_tiny(folder, architecture, **config)


def prompts_of(*lengths):
    return [random.Random(length).choices(range(256), k=length) for length in lengths]


def assert_same(completions, expected):
    for one, other in zip(completions, expected, strict=True):
        assert one.token_ids == other.token_ids
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def test_with_dynamic_rope_a_long_sequence_does_not_change_its_neighbours(tmp_path):
    prompts = prompts_of(100, 50, 20, 3)
    with LLM(save(tmp_path, "dynamic"), params=GREEDY, max_batch_tokens=20) as llm:
        assert not llm.batch_invariant
        done = llm.generate(prompts)
    for prompt, completion in zip(prompts, done, strict=True):
        plain, expected, cache = models.plain_model(tmp_path), [], None
        for token_ids in (prompt, *([token] for token in completion.token_ids[:-1])):
            output = plain(torch.tensor([token_ids]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            expected.append(output.logits[0, -1].log_softmax(0).max().item())
        assert completion.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_cache_that_is_computed_again_gives_the_same_tokens(kind, tmp_path):
    prompts = prompts_of(10, TRAINED - 1, TRAINED, 40)
    with LLM(save(tmp_path, kind), params=GREEDY) as llm:
        whole = llm.generate(prompts)
        token_bytes = llm.backend.thread.engine.runner.bytes_per_token
        assert [score.logprobs for score in llm.score(whole)] == [c.logprobs for c in whole]
        for count in (1, 2, 20):
            begun = llm.generate(prompts, max_tokens=count)
            aborted = [
                replace(part, finish_reason="abort", params=full.params)
                for part, full in zip(begun, whole, strict=True)
            ]
            assert_same([llm.resume(each) for each in aborted], whole)
    with LLM(tmp_path, params=GREEDY, max_model_len=96, kv_cache_bytes=96 * token_bytes) as llm:
        assert_same(llm.generate(prompts), whole)
        assert llm.backend.thread.engine.scheduler.preemptions


@pytest.mark.parametrize("kind", MODELS)
def test_a_refusal_names_the_context_that_makes_it_batch_invariant(kind, tmp_path):
    save(tmp_path, kind)
    for option in ({"runner": "packed"}, {"draft": "lookup"}):
        with pytest.raises(RefusedError, match=f"set max_model_len to {TRAINED} or less"):
            LLM(tmp_path, **option)
    [prompt] = prompts_of(14)
    with LLM(tmp_path, params=GREEDY, max_model_len=TRAINED, draft="lookup") as llm:
        assert llm.batch_invariant
        [done] = llm.generate([prompt], max_tokens=TRAINED - len(prompt))
    rows = models.plain_logprobs(models.plain_model(tmp_path), prompt + done.token_ids)
    assert done.logprobs == pytest.approx(rows[len(prompt) - 1 : -1].amax(1).tolist(), abs=1e-3)
