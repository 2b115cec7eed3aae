"""The kernels against the reference. tests/gpu/test_sampler.py runs these on Triton too."""

import math
import os
import random

import numpy as np
import pytest
import torch

from endstop import SamplingError, SamplingParams, StopMatcher
from endstop.contract.layers import resolve
from endstop.contract.sample import Sample
from endstop.contract.vocabulary import Vocabulary
from endstop.kernels import layout as at
from endstop.sampling import devices
from endstop.sampling.batch import sample_batch
from endstop.sampling.finish import Finisher, Run
from endstop.sampling.reference import sample_row
from endstop.sampling.row import Row

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["triton"] if INTERPRETED else ["own", "fallback"])
def kernels(request):
    if request.param == "triton":
        kernels = devices.checked_triton_kernels(DEVICE)
        assert kernels is not devices.FALLBACK
        return kernels
    return devices.kernels_for(DEVICE) if request.param == "own" else devices.FALLBACK


def random_logits(rng, size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    values = values * rng.choice([0.01, 1, 4]) + rng.choice([0, -80, 30])
    if rng.random() < 0.4:
        values[rng.choices(range(size), k=5)] += 12
    if rng.random() < 0.3:
        values = values.round()  # ties, and both zeros
    if rng.random() < 0.3:
        values[rng.choices(range(size), k=rng.choice([1, size, 5 * size]))] = -math.inf
    if rng.random() < 0.05:
        values[rng.randrange(size)] = rng.choice([math.nan, -math.nan, math.inf])
    return values


def random_row(rng, size):
    params = SamplingParams(
        temperature=rng.choice([0, 1e-300, 1e-6, 0.3, 0.7, 1, 1, 2.5, 1e30]),
        top_k=rng.choice([None, None, 2, 50, 700]),
        top_p=rng.choice([1, 1, 1e-9, 0.3137, 0.9013]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        logprobs=rng.choice([None, 0, 4]),
        logprobs_mode=rng.choice(["raw", "tempered", "processed"]),
        return_kept_sets=rng.random() < 0.4,
        **rng.choice([{}, {}, {"logit_bias": {0: 3}}, {"repetition_penalty": 1.3}]),
    )
    allowed = np.arange(size) % 3 == 1 if rng.random() < 0.15 else None
    history = rng.choices(range(size), k=4)
    row = Row(resolve(params), rng.getrandbits(64), rng.randrange(99), history, allowed=allowed)
    if params.logprobs is not None and params.temperature > 0.1 and rng.random() < 0.3:
        row.forced = rng.randrange(size)
    return row


@pytest.mark.parametrize("size", [1, 2, 255, 257, 4099, *([] if INTERPRETED else [50_257])])
def test_the_sampler_equals_the_reference(kernels, size):
    rng = random.Random(size)
    count = 30 if INTERPRETED else 80 if size > 10_000 else 400
    logits = torch.stack([random_logits(rng, size) for _ in range(count)])
    rows, before = [random_row(rng, size) for _ in range(count)], logits.clone()
    draws = sample_batch(logits.to(DEVICE), rows, kernels.sample).to_host()
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    for values, row, draw in zip(logits, rows, draws, strict=True):
        try:
            expected = sample_row(values, row)
        except SamplingError as error:
            expected = error
        if isinstance(expected, SamplingError):
            assert str(draw) == str(expected)
            continue
        assert draw.token_id == expected.token_id, row
        assert draw.logprob == pytest.approx(expected.logprob, abs=2e-4), row
        assert draw.kept_set == expected.kept_set, row
        tops = [list((each.top_logprobs or {}).values()) for each in (draw, expected)]
        assert tops[0] == pytest.approx(tops[1], abs=2e-4, rel=1e-4), row


def test_finish_reasons_equal_the_stop_matchers_in_a_mixed_batch(kernels):
    rng = random.Random(0)
    table = [bytes(rng.choices(b"ab\xc3\xa9", k=rng.randrange(4))) for _ in range(12)]
    vocabulary = Vocabulary(table, [10, 11], [11])
    finisher = Finisher(vocabulary, len(table), DEVICE, kernels.finish)
    live = []
    for _ in range(25 if INTERPRETED else 1000):
        params = SamplingParams(
            stop=[
                "".join(rng.choices("abé", k=rng.randint(1, 4))) for _ in range(rng.randrange(4))
            ],
            stop_token_ids=rng.choice([[], [9]]),
            ignore_eos=rng.random() < 0.7,
            min_tokens=rng.randrange(4),
            max_tokens=rng.randint(4, 12),
        )
        ids = vocabulary.ending_ids(params)
        sample = Sample(prompt_token_ids=[0], params=params, stop_set=ids, ending_ids=ids)
        live.append((sample, StopMatcher(vocabulary, params), 0))
    seen = set()
    while live:
        steps = [rng.choices(range(12), k=rng.randint(1, 4)) for _ in live]
        drafts = [[t if rng.random() < 0.8 else 99 for t in step[:-1]] for step in steps]
        runs = [
            Run(s, state, len(m.token_ids), d)
            for (s, m, state), d in zip(live, drafts, strict=True)
        ]
        judged = finisher.judge(
            torch.tensor([t for step in steps for t in step], device=DEVICE), runs
        )
        batch, live = zip(live, steps, drafts, judged.tolist(), strict=True), []
        for (sample, matcher, _), step, draft, (kept, reason, state) in batch:
            before = len(matcher.token_ids)
            matcher.feed(step[: [*draft, 99].index(99) + 1])
            ending = {int: at.STOP_ID, str: at.STOP_STRING}.get(
                type(matcher.stop_reason), at.LENGTH
            )
            assert kept == len(matcher.token_ids) - before
            assert reason == (ending if matcher.finish_reason else at.GOES_ON)
            seen.add(reason)
            if not matcher.finish_reason:
                live.append((sample, matcher, state))
    assert len(seen) == 4


@pytest.mark.parametrize("count", [1, 5, 100])
def test_top_logprobs_take_the_lowest_ids_among_ties(kernels, count):
    logits = torch.randn(4, 3000, generator=torch.Generator().manual_seed(0)).round()
    row = Row(SamplingParams(temperature=0, logprobs=count))
    draws = sample_batch(logits.to(DEVICE), [row] * 4, kernels.sample).to_host()
    for values, draw in zip(logits.tolist(), draws, strict=True):
        assert list(draw.top_logprobs) == sorted(range(3000), key=lambda i: -values[i])[:count]
