import math

import pytest
import torch

from endstop import LLM, ContextLengthError, PromptError, Request, SamplingError
from tests.support import models

SETTINGS = [
    {"temperature": 0.7, "top_p": 0.8, "top_k": 40},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.3, "logit_bias": {97: 4}, "min_p": 0.02},
    {"regex": "[a-d]{3,12}", "min_tokens": 5, "top_p": 0.9},
    {"bad_words": ["aa", "b"], "logit_bias": {97: 9, models.EOS: 6}, "min_tokens": 6},
    {"greedy": True},
]


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("runner", ["packed", "native"])
def test_a_sample_scores_as_it_was_sampled(byte_checkpoint, runner, mode):
    requests = [Request("abc", max_tokens=30, seed=0, **each) for each in SETTINGS]
    with LLM(byte_checkpoint, runner=runner, max_batch_tokens=24) as llm:
        done = llm.generate(requests, logprobs=3, logprobs_mode=mode)
        steps = llm.backend.thread.engine.steps
        scores = llm.score(requests, [c.token_ids for c in done], logprobs=3, logprobs_mode=mode)
        assert llm.backend.thread.engine.steps - steps < 15  # as prefill
    for sampled, score in zip(done, scores, strict=True):
        assert score.logprobs == pytest.approx(sampled.logprobs, abs=1e-4)
        assert [*map(list, score.top_logprobs)] == [*map(list, sampled.top_logprobs)]
        assert (score.token_ids, score.logprobs_mode) == (sampled.token_ids, mode)


@pytest.mark.parametrize("architecture", ["llama", "mamba", "phi3:longrope"])
def test_no_stop_ends_a_continuation(architecture, tmp_path):
    token_ids = [5, models.EOS, *b"stop here, and go on for long"]
    with LLM(models.save_tiny(tmp_path, architecture), params={"stop": "stop", "n": 2}) as llm:
        [score] = llm.score([1, 2], token_ids, max_tokens=2)
    plain = models.plain_model(tmp_path)
    expected = [
        float(models.plain_logprobs(plain, [1, 2, *token_ids[:place]])[-1, token])
        for place, token in enumerate(token_ids)
    ]
    assert score.logprobs == pytest.approx(expected, abs=1e-3)


def test_a_token_that_is_ruled_out_has_no_mass(tiny):
    [best] = tiny.generate("a", greedy=True, max_tokens=1)[0].token_ids
    scores = tiny.score("a", [[best], [best + 1]], min_p=1, logprobs_mode="processed")
    assert [each.logprobs for each in scores] == [[0.0], [-math.inf]]
    [banned] = tiny.score("a", "xyz", bad_words=["y"], logprobs_mode="tempered")
    assert [value == -math.inf for value in banned.logprobs] == [False, True, False]
    with pytest.raises(SamplingError, match="does not allow token id 121"):
        tiny.score("a", "xyz", regex="x+", logprobs_mode="tempered")


def test_kinds_of_input(tiny):
    chat = [{"role": "user", "content": "Hi"}]
    [text], [ids] = tiny.score(chat, "yes"), tiny.score(chat, torch.tensor([*b"yes"]))
    assert text == ids
    assert text.prompt_token_ids == tiny.generate(chat, max_tokens=1)[0].prompt_token_ids
    assert len(tiny.score([1], [2] * (models.CONTEXT - 1))[0].logprobs) == models.CONTEXT - 1


@pytest.mark.parametrize(
    ("prompts", "continuations", "error", "message"),
    [
        (["a", "b"], ["c"], PromptError, "2 prompts and 1 continuations"),
        ("a", "", PromptError, "some text or token ids"),
        ("a", [], PromptError, "some text or token ids"),
        ("a", None, PromptError, "text or token ids"),
        ("a", [1, 999], PromptError, "999, which is no id"),
        ("a", [1, 2.5], PromptError, "2.5, which is no id"),
        ("a", [1] * models.CONTEXT, ContextLengthError, "too long to score"),
    ],
)
def test_bad_input(tiny, prompts, continuations, error, message):
    with pytest.raises(error, match=message):
        tiny.score(prompts, continuations)
