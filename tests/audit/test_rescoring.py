"""The audit's fast paths against plain ones."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from endstop import SamplingParams
from endstop.audit import forward, replay
from endstop.audit.compact_logits import CompactLogits
from endstop.audit.hypotheses import Sampling
from endstop.sampling.reference import kept_tokens, sample_row
from endstop.sampling.row import Row
from tests.support.models import plain_model, save_tiny

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.5, "top_k": 7},
    {"temperature": 1.5, "top_p": 0.9},
    {"temperature": 0.8, "top_k": 400, "top_p": 0.95, "min_p": 0.01},
    {"min_p": 0.1},
]


def random_logits(vocabulary):
    """Flat and peaked rows, with ties, and one token banned."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(24, vocabulary, generator=generator) * torch.linspace(0.5, 5, 24)[:, None]
    logits[12::2] = logits[12::2].bfloat16().float()
    logits[:, 3] = -math.inf
    return logits


@pytest.mark.parametrize("vocabulary", [50, 5000])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_compact_logits_give_the_references_logprobs(settings, vocabulary):
    logits = random_logits(vocabulary)
    for mode in ("raw", "tempered", "processed"):
        params = SamplingParams(**settings, logprobs=0, logprobs_mode=mode)
        draws = [sample_row(row, Row(params, seed)) for seed, row in enumerate(logits)]
        compact = CompactLogits.of(
            logits, logits, torch.tensor([[each.token_id] for each in draws])
        )
        logprobs, error = compact.logprobs(mode, Sampling.of(params)), 2e-3
        if mode == "processed":
            error += compact.error(Sampling.of(params))
        assert ((logprobs - torch.tensor([each.logprob for each in draws])).abs() <= error).all()


@pytest.mark.parametrize("settings", SETTINGS[2:], ids=str)
def test_slack_covers_every_cut_that_such_an_error_gives(settings):
    logits, params = random_logits(5000), SamplingParams(**settings)
    compact = CompactLogits.of(logits, logits, torch.zeros(24, 1, dtype=torch.long))
    slack = torch.full((24,), 0.2)
    shallow, deep = (compact.cut(Sampling.of(params), each) for each in (-slack, slack))
    errors = 0.2 * torch.rand(logits.shape, generator=torch.Generator().manual_seed(1))
    for row, wrong, least, most in zip(logits, logits + errors, shallow, deep, strict=True):
        kept = kept_tokens(wrong, (wrong - wrong.max()) / params.temperature, params)
        depths = row.max() - row
        assert depths[kept].max() <= most
        assert kept[depths < least].all()


@pytest.mark.parametrize("settings", [SETTINGS[0], *SETTINGS[2:]], ids=str)
def test_replay_picks_the_references_token(settings):
    logits, params = random_logits(5000), SamplingParams(**settings)
    for seed, row in enumerate(logits):
        drawn, depths = sample_row(row, Row(params, seed, 5)).token_id, row.max() - row
        cut = depths[kept_tokens(row, -depths / params.temperature, params)].max()[None]
        for token in (drawn, int(row.argmax())):
            noise, rivals = replay.noise_and_rivals(row, token, seed, 5)
            own = depths[token][None], torch.tensor([noise]), rivals[None]
            assert (replay.lead(*own, params.temperature, cut) > 0) == (token == drawn)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_moe", "gpt2", "mamba"])
def test_logits_in_pieces_equal_one_plain_pass(architecture, tmp_path, monkeypatch):
    model = plain_model(save_tiny(tmp_path, architecture))
    narrow = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, attn_implementation="eager"
    )
    monkeypatch.setattr(forward, "_LOGITS_AT_ONCE", 7 * 264)
    sequences, wanted = [list(range(40)), list(range(90, 100))], [list(range(5, 40)), [2, 9]]

    def ours(dtype):
        with forward.for_scoring(model):
            pieces = list(forward.logits_of(model, sequences, wanted, dtype))
        assert max(map(len, pieces)) == 7
        return torch.cat(pieces).log_softmax(1)

    @torch.no_grad()
    def plain(of):
        pairs = zip(sequences, wanted, strict=True)
        return (
            torch.cat([of(torch.tensor([s])).logits[0, w] for s, w in pairs]).float().log_softmax(1)
        )

    exact = plain(model)
    assert torch.allclose(ours(torch.float32), exact, atol=1e-4)
    noise, real_noise = (
        (each - exact).abs().median() for each in (ours(torch.bfloat16), plain(narrow))
    )
    assert noise / real_noise == pytest.approx(1, abs=0.2)
