"""The sample and finish kernels: the tests of every device's kernels, and a real vocabulary."""

import math

import pytest
import torch

from endstop import SamplingParams
from endstop.contract.layers import resolve
from endstop.kernels import cuda_floor, cuda_sample
from endstop.kernels import layout as at
from endstop.sampling.batch import sample_batch
from endstop.sampling.reference import kept_tokens, sample_row
from endstop.sampling.row import Row
from tests.gpu.device import DEVICE, ON_GPU
from tests.sampling.test_kernels import (  # noqa: F401
    test_finish_reasons_equal_the_stop_matchers_in_a_mixed_batch,
    test_the_sampler_equals_the_reference,
    test_top_logprobs_take_the_lowest_ids_among_ties,
)

SIZE = 151_936 if ON_GPU else 24_001
TOP_K, TOP_P = {"top_k": 50}, {"top_p": 0.9}


def logits_of(kind, size=SIZE, seed=0):
    generator = torch.Generator().manual_seed(seed)
    flat = torch.randn(size, generator=generator)
    peaked = 2 * flat
    likely = torch.randint(size, (40,), generator=generator)
    peaked[likely] = 14 + 2 * torch.randn(40, generator=generator)
    ids = torch.arange(size)
    return {
        "peaked": peaked,
        "flat": flat,
        "flat bfloat16": flat.bfloat16().float(),
        "equal": torch.zeros(size).copysign(flat),
        "mostly banned": flat.masked_fill(ids % 2000 != 7, -math.inf),
        "best in one lane": flat + 9 * (ids % cuda_sample.BLOCK == 5),
        "every magnitude": flat.sign() * (flat.abs() * -20).exp().clamp(min=1e-37),
        "lowest float": flat.masked_fill(ids % 3 == 0, torch.finfo().min),
    }[kind]


def row_with(filters, seed=0):
    params = SamplingParams(temperature=0.7, logprobs=0, logprobs_mode="processed", **filters)
    return Row(resolve(params), seed)


@pytest.mark.parametrize(
    "kind",
    [
        "peaked",
        "flat",
        "flat bfloat16",
        "equal",
        "mostly banned",
        "best in one lane",
        "every magnitude",
        "lowest float",
    ],
)
def test_filters_keep_what_the_reference_keeps(kernels, kind):
    filters = [{"top_k": 10}, TOP_P, {"top_k": 20_000}, {"top_k": 900, "top_p": 0.61}] * (
        4 if ON_GPU else 1
    )
    rows = [row_with(each, seed) for seed, each in enumerate(filters)]
    logits = torch.stack([logits_of(kind, seed=seed) for seed in range(len(rows))])
    results = sample_batch(logits.to(DEVICE), rows, kernels.sample).results.cpu()
    for values, row, result in zip(logits, rows, results, strict=True):
        # Top-k is exact. Top-p's sums are rounded, which may move the floor past a near-tie.
        tempered = (values.double() - values.max()) / row.params.temperature
        margin = 2e-6 if row.params.top_p < 1 else 0
        fewest, most = (
            kept_tokens(values, tempered, row.params.model_copy(update={"top_p": top_p}))
            & values.isfinite()
            for top_p in (row.params.top_p - margin, row.params.top_p + margin)
        )
        kept = (values >= result[at.FLOOR]) & values.isfinite()
        assert fewest.sum() <= kept.sum() <= most.sum()
        expected = sample_row(values, row)
        assert result[at.TOKEN] == expected.token_id
        assert float(result[at.LOGPROB]) == pytest.approx(expected.logprob, abs=1e-4)


def test_min_p_cuts_between_neighbouring_floats(kernels):
    rows = [row_with({"min_p": share / 20}) for share in range(1, 9)]
    logits = torch.full((len(rows), 4), 3.0)
    for values, row in zip(logits, rows, strict=True):
        values[1:] = 3 + 0.7 * math.log(row.params.min_p)
        values[2:] = values[2:].nextafter(torch.tensor([-9.0, 9.0]))
    draws = sample_batch(logits.to(DEVICE), rows, kernels.sample).to_host()
    expected = [each.logprob for each in map(sample_row, logits, rows)]
    assert [each.logprob for each in draws] == pytest.approx(expected, abs=1e-5)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter can count loads")
@pytest.mark.parametrize(
    ("kind", "filters", "passes"),
    [
        ("peaked", {}, 3),  # the peak, the draw and the logprob's total
        ("peaked", TOP_K, 4),
        ("flat", TOP_K, 4),
        ("peaked", TOP_P, 5),
        ("peaked", TOP_K | TOP_P, 6),
        ("flat", TOP_P, 9),
        ("flat bfloat16", TOP_P, 9),
    ],
    ids=str,
)
def test_passes_over_the_vocabulary(kernels, kind, filters, passes, monkeypatch):
    firsts, load_block = [], cuda_floor.load_block

    def counted(values, start, *rest):
        firsts.append(int(start) == 0)
        return load_block(values, start, *rest)

    for module in (cuda_floor, cuda_sample):
        monkeypatch.setattr(module, "load_block", counted)
    sample_batch(logits_of(kind, 151_936)[None], [row_with(filters)], kernels.sample)
    assert sum(firsts) == passes
