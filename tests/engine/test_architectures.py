import random

import pytest
import torch

from endstop import LLM, CheckpointError
from tests.support import models


@pytest.mark.parametrize("architecture", [*models.PACKED, *models.NATIVE])
def test_matches_a_plain_forward(architecture, tmp_path):
    models.save_tiny(tmp_path, architecture)
    rng = random.Random(0)
    # Past every window, chunk, page and RoPE switch of these configs, in prefill and in decoding.
    prompts = [[rng.randrange(256) for _ in range(length)] for length in (1, 18, 45)]
    with LLM(tmp_path, max_batch_tokens=20) as llm:
        runner = llm.backend.thread.engine.runner.name
        done = llm.generate(
            prompts, max_tokens=16, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0
        )
    assert runner == ("packed" if architecture in models.PACKED else "native")
    plain = models.plain_model(tmp_path)
    for prompt, completion in zip(prompts, done, strict=True):
        rows = models.plain_logprobs(plain, prompt)
        expected = [float(rows[i, token]) for i, token in enumerate(prompt[1:])]
        assert completion.prompt_logprobs == pytest.approx(expected, abs=1e-3)
        expected = [
            float(models.plain_logprobs(plain, prompt + completion.token_ids[:i])[-1, token])
            for i, token in enumerate(completion.token_ids)
        ]
        assert completion.logprobs == pytest.approx(expected, abs=1e-3)


def test_missing_weights_are_not_made_up(tmp_path):
    models.save_tiny(tmp_path, "llama")
    config = tmp_path / "config.json"
    config.write_text(
        config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3')
    )
    with pytest.raises(CheckpointError, match="lacks 9 weights"):
        LLM(tmp_path)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(CheckpointError, match="encoder-decoder"):
        LLM("google-t5/t5-small")


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
def test_the_fused_pass_follows_updates_of_biases_and_norms(architecture, tmp_path):
    """A new model's biases are 0 and its norms 1, which would hide their place."""
    plain = models.plain_model(models.save_tiny(tmp_path, architecture))
    with torch.no_grad():
        for number, weight in enumerate(plain.parameters()):
            weight.add_(0.2 * torch.randn_like(weight))
            weight.copy_(weight.bfloat16() if number % 3 else weight)  # stored in either width
    prompt = random.Random(0).choices(range(256), k=40)
    with LLM(tmp_path) as llm:
        assert llm.backend.thread.engine.runner.fused
        llm.update_weights(plain.state_dict())
        [done] = llm.generate([prompt], max_tokens=1, prompt_logprobs=0)
    expected = models.plain_logprobs(plain, prompt)[range(39), prompt[1:]]
    assert done.prompt_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_model_that_transformers_cannot_run_is_a_checkpoint_error(tmp_path):
    with pytest.raises(CheckpointError, match="own forward pass fails"):
        LLM(models.save_tiny(tmp_path, "llama", num_key_value_heads=3))
