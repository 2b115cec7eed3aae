import math

import pytest
import torch

from endstop import Request, SamplingError, SamplingParams, SettingError
from endstop.sampling import sample
from tests.support import models

FLAT = torch.zeros(3, 1000)


def test_it_draws_what_the_engine_draws(tiny, tiny_folder):
    params = SamplingParams(seed=9, top_p=0.9, frequency_penalty=0.5, logprobs=0)
    [done] = tiny.generate(Request("ab", params), max_tokens=8, ignore_eos=True)
    logits = models.plain_logprobs(models.plain_model(tiny_folder), [97, 98, *done.token_ids])[1:-1]
    outputs = [done.token_ids[:position] for position in range(8)]
    token_ids, logprobs = sample(logits, [params] * 8, output_token_ids=outputs)
    assert token_ids.tolist() == done.token_ids
    assert logprobs.tolist() == pytest.approx(done.logprobs, abs=1e-4)


def test_seeds_and_positions():
    def draw(params, **inputs):
        return sample(FLAT, params, **inputs).token_ids.tolist()

    assert len(set(draw({"seed": 1}))) == 3
    assert draw({"seed": 1}) == draw({"seed": 1}) != draw({"seed": 1}, positions=1)
    assert len(set(draw([{"seed": 1}] * 3))) == 1
    assert draw(None) != draw(None)


def test_masks_narrow_types_and_rows_that_ask_for_no_logprob():
    logits = torch.tensor([[3.0, 2, 1], [3, 2, 1]], dtype=torch.bfloat16, requires_grad=True)
    params = [
        {"greedy": True, "logprobs": 0},
        {"greedy": True, "min_tokens": 1, "stop_token_ids": 1},
    ]
    result = sample(logits, params, allowed=torch.tensor([False, True, True]))
    assert result.token_ids.tolist() == [1, 2]
    assert result.logprobs.tolist() == pytest.approx([-1.4076, math.nan], abs=1e-4, nan_ok=True)
    assert sample(logits[:0], {}).token_ids.tolist() == []


@pytest.mark.parametrize(
    ("params", "inputs", "message"),
    [
        ({"repetition_penalty": 2}, {"output_token_ids": [[]] * 3}, "needs prompt_token_ids"),
        ({"presence_penalty": 1}, {}, "needs output_token_ids"),
        ({"regex": "a"}, {}, "allowed"),
        ({"bad_words": "a"}, {}, "tokenizer"),
        ({"min_tokens": 1}, {}, "stop_token_ids"),
        ({"logit_bias": {1000: 1}}, {}, "outside"),
        ([{}] * 2, {}, "2 entries"),
        ({}, {"allowed": torch.ones(3, 1000)}, "boolean"),
    ],
)
def test_a_missing_input_is_refused(params, inputs, message):
    with pytest.raises(SettingError, match=message):
        sample(FLAT, params, **inputs)


def test_a_row_with_no_token_is_named():
    with pytest.raises(SamplingError, match=r"Row 1: .*NaN"):
        sample(torch.tensor([[0.0], [math.nan]]), {})
