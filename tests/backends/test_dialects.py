from importlib import import_module

import pytest

from endstop import SamplingParams
from endstop.backends.outside.review import review
from endstop.backends.protocol import Job
from endstop.backends.registry import OUTSIDE_ENGINES
from endstop.backends.samples import make_sample
from endstop.contract.layers import resolve
from endstop.contract.params import SETTINGS


def dialect_of(engine):
    return import_module(f"endstop.backends.adapters.{engine}").DIALECT


@pytest.mark.parametrize("engine", OUTSIDE_ENGINES)
def test_every_setting_has_an_entry(engine):
    assert dialect_of(engine).settings.keys() == set(SETTINGS)


@pytest.mark.parametrize(
    ("engine", "mode", "settings", "departures"),
    [
        ("vllm", "raw", {"temperature": 1e-9}, {"temperature": "approximate"}),
        ("vllm", "raw", {"temperature": 2.5}, {"temperature": "refused"}),
        ("vllm", "processed", {"logprobs": 0}, {}),
        ("vllm", "raw", {"beam_width": 2}, {"beam_width": "refused"}),
        ("vllm", "processed", {"logprobs": 0, "logprobs_mode": "tempered", "temperature": 0.5}, {}),
        ("vllm", "processed", {"logprobs": 0, "min_tokens": 1}, {"logprobs_mode": "approximate"}),
        ("vllm", None, {"logprobs": 0}, {"logprobs_mode": "approximate"}),
        ("sglang", "tempered", {"logprobs": 0, "top_p": 0.5}, {}),
        ("sglang", "raw", {"logprobs": 0, "logit_bias": {1: 1}}, {"logprobs_mode": "approximate"}),
        ("sglang", "raw", {"bad_words": "ax", "top_p": 0.5}, {"bad_words": "approximate"}),
        ("sglang", "raw", {"bad_words": "a", "top_p": 0.5}, {}),
        ("megatron", "raw", {"top_k": 5, "top_p": 0.5}, {"top_p": "refused"}),
        ("megatron", "raw", {"top_k": 5, "top_p": 0.5, "greedy": True}, {}),
        ("megatron", "raw", {"min_tokens": 5}, {"min_tokens": "approximate"}),
        ("trtllm", "raw", {"seed": 1, "greedy": True}, {}),
    ],
)
def test_verdicts(probe_checkpoint, engine, mode, settings, departures):
    sample = make_sample(probe_checkpoint, 99, [1], resolve(SamplingParams(**settings)))
    verdicts = [v for v in review(dialect_of(engine), Job(sample), mode) if v.support != "emulated"]
    assert {verdict.setting: verdict.support for verdict in verdicts} == departures
    assert all(verdict.reason and verdict.way_out for verdict in verdicts)
