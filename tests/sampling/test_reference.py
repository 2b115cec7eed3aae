import math
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from endstop import SamplingError, SamplingParams
from endstop.contract.layers import resolve
from endstop.sampling.noise import gumbel_noise
from endstop.sampling.reference import sample_row
from endstop.sampling.row import Row

PROBABILITIES = [0.1, 0.4, 0.05, 0.25, 0.2]
LOGITS = torch.tensor(PROBABILITIES).log() + 3


def draw(logits=LOGITS, row=None, **settings):
    return sample_row(logits, Row(resolve(SamplingParams(**settings)), **row or {}))


def distribution(logits=LOGITS, row=None, mode="processed", **settings):
    top = draw(logits, row, logprobs=100, logprobs_mode=mode, **settings).top_logprobs
    return [math.exp(top.get(token, -math.inf)) for token in range(len(logits))]


def normalised(weights):
    return [weight / sum(weights) for weight in weights]


DISTRIBUTIONS = [
    ({}, PROBABILITIES),
    ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
    ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
    ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
    # Top-k leaves 0.85, of which two tokens hold 0.76. On the whole they would hold only 0.65.
    ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    # Temperature comes first: squared, two tokens hold 0.81.
    ({"temperature": 0.5, "top_p": 0.7}, [0, 0.16, 0, 0.0625, 0]),
    ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
    ({"logit_bias": {2: math.log(10)}, "top_k": 2}, [0, 0.4, 0.5, 0, 0]),
]


@pytest.mark.parametrize(("settings", "weights"), DISTRIBUTIONS)
def test_frequencies_pass_a_chi_square_test(settings, weights):
    assert distribution(**settings) == pytest.approx(normalised(weights), abs=1e-6)
    params, draws = resolve(SamplingParams(**settings)), 3000
    counts = Counter(
        sample_row(LOGITS, Row(params, i // 30, i % 30)).token_id for i in range(draws)
    )
    kept = [token for token, weight in enumerate(weights) if weight]
    assert set(counts) == set(kept)
    expected = [draws * normalised(weights)[token] for token in kept]
    assert stats.chisquare([counts[token] for token in kept], expected).pvalue > 1e-3


def test_the_three_logprob_modes():
    settings = {"temperature": 0.5, "top_k": 2, "row": {"banned": [3]}}
    assert distribution(mode="raw", **settings) == pytest.approx(PROBABILITIES)
    assert distribution(mode="tempered", **settings) == pytest.approx(
        normalised([0.01, 0.16, 0.0025, 0, 0.04])
    )
    assert distribution(mode="processed", **settings) == pytest.approx([0, 0.8, 0, 0, 0.2])


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1, "temperature": 3}])
@pytest.mark.parametrize("mode", ["tempered", "processed"])
def test_greedy_reports_temperature_one_with_no_filters(greedy, mode):
    drawn = draw(row={"banned": [1]}, logprobs=0, logprobs_mode=mode, top_p=0.1, **greedy)
    assert (drawn.token_id, drawn.logprob) == (3, pytest.approx(math.log(0.25 / 0.6)))


def test_bias_comes_before_the_penalties_and_only_one_counts_the_prompt():
    edited = distribution(
        torch.tensor([2.0, -1.0, 3.0, 1.0]),
        {"prompt_token_ids": [0, 0], "output_token_ids": [1, 2, 2]},
        logit_bias={0: 2},
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=0.25,
    )
    assert edited == pytest.approx(normalised([math.exp(x) for x in (2, -2.75, 0.5, 1)]))


def test_ties_are_kept_and_greedy_takes_the_lowest_id():
    logits = torch.tensor([0.0, 2.0, 1.0, 2.0, 1.0])
    assert draw(logits, temperature=0).token_id == 1
    assert [p > 0 for p in distribution(logits, top_k=3)] == [False, True, True, True, True]
    assert distribution(logits, top_p=0.01) == pytest.approx([0, 0.5, 0, 0.5, 0])


@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-9])
def test_a_tiny_temperature_gives_no_nan(temperature):
    drawn = draw(temperature=temperature, top_p=0.9, logprobs=0, logprobs_mode="processed")
    assert (drawn.token_id, drawn.logprob) == (1, 0)


def test_rows_with_no_token():
    with pytest.raises(SamplingError, match="NaN"):
        draw(torch.tensor([0.0, math.nan]), {"banned": [1]}, temperature=0)
    with pytest.raises(SamplingError, match="banned"):
        draw(row={"allowed": np.array([True, False]), "banned": [0]})


def test_the_noise_is_gumbel_and_never_changes():
    noise = gumbel_noise(7, 3, 50_000, "cpu")
    assert stats.kstest(noise, "gumbel_r").pvalue > 1e-3
    assert abs(np.corrcoef(noise, gumbel_noise(7, 4, 50_000, "cpu"))[0, 1]) < 0.02
    assert int(noise.argmax()) == 11885  # stored seeds must replay in every release
