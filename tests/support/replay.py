"""Checks of replay data against a plain forward pass, for any backend."""

import numpy as np
import pytest

from tests.support import models


def normalised_over_kept_sets(model, token_ids, kept_sets, start, temperature):
    """The logprobs of `token_ids[start:]`, as a trainer would compute them."""
    rows = models.plain_logprobs(model, token_ids)[start - 1 : -1] / temperature
    return [
        float(row[token] - (row[kept] if kept else row).logsumexp(0))
        for row, token, kept in zip(rows, token_ids[start:], kept_sets, strict=True)
    ]


def check_kept_sets(model, done):
    whole, sets = done.prompt_token_ids + done.token_ids, done.kept_sets.split()
    assert all(token in kept for token, kept in zip(done.token_ids, sets, strict=True) if kept)
    start, temperature = len(done.prompt_token_ids), done.params.temperature or 1
    expected = normalised_over_kept_sets(model, whole, sets, start, temperature)
    sampled = [value * counts for value, counts in zip(expected, done.loss_mask, strict=True)]
    assert done.logprobs == pytest.approx(sampled, abs=1e-3)


def check_routed_experts(model, done):
    expected = models.plain_routed_experts(model, done.prompt_token_ids + done.token_ids)[:-1]
    assert done.routed_experts.dtype == np.int16
    np.testing.assert_array_equal(np.sort(done.routed_experts), expected)


def check_sequence(plain, token_ids, loss_mask, logprobs, kept_sets, experts):
    sets = kept_sets.split()
    assert [int(bool(each)) for each in sets] == loss_mask
    expected = normalised_over_kept_sets(plain, token_ids, sets[1:], 1, 1.0)
    assert logprobs[1:] == pytest.approx(np.array(expected) * loss_mask[1:], abs=1e-3)
    np.testing.assert_array_equal(
        np.sort(experts), models.plain_routed_experts(plain, token_ids)[:-1]
    )
