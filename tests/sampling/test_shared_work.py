import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from endstop import SamplingParams
from endstop.sampling.edits import edit_logits
from endstop.sampling.logprobs import top_logprobs
from endstop.sampling.row import Row

VALUES = st.sampled_from([-math.inf, -3.0, -2.0, -1.0, -0.5])
TOKENS = st.lists(st.integers(0, 5), max_size=4)


@given(st.lists(VALUES, min_size=1, max_size=8), st.integers(1, 9))
def test_top_logprobs_are_those_of_a_full_sort(values, count):
    ranked = sorted(enumerate(values), key=lambda pair: -pair[1])
    expected = [pair for pair in ranked if pair[1] > -math.inf][:count]
    assert list(top_logprobs(torch.tensor(values), count).items()) == expected


@given(st.lists(TOKENS, min_size=2, max_size=2), st.lists(TOKENS, min_size=4, max_size=4))
def test_rows_that_share_a_bias_and_a_prompt_are_edited_as_alone(prompts, outputs):
    layers = [SamplingParams(logit_bias={t: 2}, repetition_penalty=2) for t in range(2)]
    shared = {}
    for number, output in enumerate(outputs):
        row = Row(layers[number % 2], 0, 0, prompts[number // 2], output)
        edit_logits(logits := torch.full([6], 2.0), row, shared)
        biased = [4 if token == number % 2 else 2 for token in range(6)]
        seen = {*row.prompt_token_ids, *output}
        assert logits.tolist() == [x / 2 if t in seen else x for t, x in enumerate(biased)]
